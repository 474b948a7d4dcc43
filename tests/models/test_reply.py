"""`Reply` and `Request`, fed with outputs in place of an engine."""

import asyncio
import gc
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qdequant.models.engine.request import Call, EngineRequest, Output, SamplingParams, token_array
from qdequant.models.reply import Reply, Signal
from qdequant.models.request import Request
from qdequant.models.text import Detokenizer

PROMPT = EngineRequest(token_array([1, 2, 3]), SamplingParams(), 2, 99, Call())
PATIENCE = 60


class Fed:
    """A request whose token i has the bytes `pieces[i]`."""

    def __init__(self, pieces=(b"a", b"b", b"c"), stop_texts=()):
        tokenizer = SimpleNamespace(spell=lambda tokens, may_be_whole: [pieces[token] for token in tokens])
        self.reply, self.cancel = Reply(Detokenizer(tokenizer), stop_texts, has_logprobs=True), mock.Mock()
        self.request = Request(self.reply, self.cancel)

    def give(self, token=None, **end):
        return self.reply(Output(PROMPT, token, *(() if token is None else (-token, {token: -token})), **end))

    def await_reader(self, signal, count=1):
        deadline = time.monotonic() + PATIENCE
        while len(signal.waiters) < count and time.monotonic() < deadline:
            time.sleep(1e-3)


@st.composite
def cut_texts(draw):
    """A text's bytes, cut anywhere. Some pieces are empty, as a start token's is."""
    data = draw(st.text("abé🦙", min_size=1, max_size=14)).encode()
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def first_stop(pieces, stops):
    """How many pieces it takes to complete a stop text, and the bytes before the earliest that they hold."""
    for count in range(1, len(pieces) + 1):
        data = b"".join(pieces[:count])
        if found := [at for stop in stops if (at := data.find(stop.encode())) >= 0]:
            return count, data[: min(found)]
    return None, data


@settings(max_examples=150)
@given(cut_texts(), st.lists(st.text("abé🦙", min_size=1, max_size=4), min_size=1, max_size=3))
@example([b"a", b"a", b"a", b"b"], ["aab"])
@example([b"baba", b"b"], ["bab", "ab"])
@example([b"a\xc3", b"\xa9b"], ["é"])
@example([b"a\xc3", b"\xa9b"], ["b"])
def test_a_reply_ends_before_its_first_stop_text_and_streams_all_that_is_safe(pieces, stops):
    fed, (count, expected), deltas = Fed(pieces, stops), first_stop(pieces, stops), []
    for token in range(count or len(pieces)):
        assert fed.give(token) == (token + 1 == count)
        deltas += fed.request.take_deltas()
        streamed = "".join(delta.text for delta in deltas).encode()
        assert expected.startswith(streamed)
        data = b"".join(pieces[: token + 1])
        is_whole = data.decode(errors="ignore").encode() == data
        may_begin = any(data.endswith(stop[:n].encode()) for stop in stops for n in range(1, len(stop) + 1))
        if is_whole and not may_begin and token + 1 != count:
            assert streamed == data
    if not count:
        assert fed.give(finish_reason="length")

    result, deltas = fed.request.result(), [*deltas, *fed.request]
    assert (result.text, result.finish_reason) == (expected.decode(), "stop" if count else "length")
    prefixes = [b"".join(pieces[:n]) for n in range(len(pieces) + 1)]
    whole_tokens = [n for n, prefix in enumerate(prefixes) if result.text.startswith(prefix.decode(errors="replace"))]
    assert result.tokens == list(range(whole_tokens[-1]))
    assert result.logprobs == [-token for token in result.tokens]
    assert result.top_logprobs == [{token: -token} for token in result.tokens]
    assert [token for delta in deltas for token in delta.tokens] == result.tokens
    assert "".join(delta.text for delta in deltas) == result.text
    assert all(len(delta.tokens) == len(delta.logprobs) == len(delta.top_logprobs) for delta in deltas)


@pytest.mark.parametrize("reason", ["stop", "length", "cancelled"])
def test_what_only_began_like_a_stop_text_is_given_at_the_end(reason):
    fed = Fed([b"ab", b"\xf0\x9f"], ["bc"])
    fed.give(0), fed.give(1)
    assert not fed.request.take_deltas()
    fed.give(finish_reason=reason)
    result = fed.request.result()
    assert (result.tokens, result.text, result.finish_reason) == ([0, 1], "ab\ufffd", reason)


def test_a_long_reply_leaves_the_garbage_collector_nothing_to_walk():
    fed = Fed()
    gc.collect()
    before = len(gc.get_objects())
    for _ in range(1000):
        fed.reply(Output(PROMPT, 1))
    gc.collect()
    assert len(gc.get_objects()) < before + 100
    assert fed.request.take_deltas()[-1].tokens == [1]


def test_a_stop_text_in_the_last_token_allowed_is_a_stop():
    fed = Fed([b"ab"], ["b"])
    fed.give(0, finish_reason="length")
    assert (fed.request.result().text, fed.request.result().finish_reason) == ("a", "stop")


def test_a_reader_sleeps_until_there_is_a_delta():
    fed = Fed()
    with ThreadPoolExecutor(2) as pool:
        whole, first = pool.submit(fed.request.result), pool.submit(next, fed.request)
        fed.await_reader(fed.reply.has_news), fed.await_reader(fed.reply.has_ended)
        fed.give(1)
        assert first.result(PATIENCE).text == "b"
        assert not whole.done()
        fed.give(2, finish_reason="length")
        assert whole.result(PATIENCE).text == "bc"
    assert [delta.text for delta in fed.request] == ["c"]


def test_two_readers_that_wake_for_one_delta_share_the_reply():
    fed = Fed()
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(next, fed.request) for _ in range(2)]
        fed.await_reader(fed.reply.has_news, count=2)
        fed.give(0)
        fed.await_reader(fed.reply.has_news)
        fed.give(1, finish_reason="length")
        assert sorted(reader.result(PATIENCE).text for reader in readers) == ["a", "b"]


def test_an_async_reader_leaves_its_loop_free_and_loses_nothing_to_a_timeout():
    async def read():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(fed.request), 1e-3)
        reader = asyncio.ensure_future(anext(fed.request))
        await asyncio.sleep(0)
        await asyncio.to_thread(fed.give, 0)
        first = await asyncio.wait_for(reader, PATIENCE)
        fed.give(1), fed.give(finish_reason="stop")
        return [first.text, *[delta.text async for delta in fed.request]]

    fed = Fed()
    assert asyncio.run(read()) == ["a", "b"]


def test_a_reader_whose_loop_is_closed_harms_nobody():
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(fed.request), 1e-3)

    fed = Fed()
    asyncio.run(give_up())
    assert fed.give(0, finish_reason="length")
    assert fed.request.result().text == "a"


def test_a_reader_that_waits_again_at_once_cannot_hold_the_engine():
    def wait_again():
        wakes.append(None)
        if len(wakes) < 5:
            signal.waiters.append(wait_again)

    signal, wakes = Signal(), []
    signal.waiters.append(wait_again)
    signal.wake_all()
    assert len(wakes) == len(signal.waiters) == 1


def test_an_error_follows_the_deltas_before_it():
    async def read():
        return [delta async for delta in fed.request]

    fed = Fed()
    fed.give(0), fed.give(error=MemoryError("no room"))
    assert next(fed.request).text == "a"
    for reader in fed.request.__next__, fed.request.result, lambda: asyncio.run(read()):
        with pytest.raises(MemoryError, match="no room"):
            reader()


def test_a_timeout_leaves_the_request_running():
    fed = Fed()
    with pytest.raises(TimeoutError, match="after 0 s"):
        fed.request.result(timeout=0)
    with pytest.raises(ValueError, match=r"timeout .* found -1"):
        fed.request.result(timeout=-1)
    fed.cancel.assert_not_called()
    fed.give(0, finish_reason="length")
    assert fed.request.result(timeout=0).tokens == [0]


@pytest.mark.parametrize("has_ended", [False, True])
def test_dropping_a_request_cancels_it_unless_it_has_ended(has_ended):
    fed = Fed()
    fed.give(0, finish_reason="length" if has_ended else None)
    del fed.request
    assert fed.cancel.called != has_ended


def test_a_result_can_be_pickled_but_not_its_request():
    fed = Fed()
    fed.give(0, finish_reason="length")
    assert pickle.loads(pickle.dumps(fed.request.result())) == fed.request.result()
    with pytest.raises(TypeError, match="but its result can"):
        pickle.dumps(fed.request)
