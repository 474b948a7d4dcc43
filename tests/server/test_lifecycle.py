"""Clients that leave, wait or do not read, and the ends of the process."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.server.running import PATIENCE, Server, user, wait_until
from tests.server.scripted import DEFAULT_REPLY, FAIL_DEVICE, FOREVER

CHAT = "/v1/chat/completions"
KEEP_ALIVES = {CHAT: b": keep-alive", "/v1/completions": b": keep-alive"}
KEEP_ALIVES |= {"/v1/responses": b"event: response.in_progress", "/v1/messages": b"event: ping"}


def any_body(text, **fields):
    """One that every API takes."""
    return {"messages": user(text), "input": text, "max_tokens": 10**6} | fields


def body_for(path, text, **fields):
    return any_body(text, **fields) | ({"prompt": text} if path == "/v1/completions" else {})


def reply_to(server, text):
    return server.call(CHAT, {"messages": user(text)}).json["choices"][0]["message"]["content"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", KEEP_ALIVES)
def test_a_client_that_leaves_frees_its_sequence(server, path, stream):
    left = server.metric("qdequant_requests_total", path=path, status="499")
    with server.sent(path, body_for(path, FOREVER, stream=stream)):
        server.wait_for(running=1)
        assert server.metric("qdequant_cache_used_tokens") > 0
    server.wait_for(running=0, admitted=0)
    assert server.metric("qdequant_requests_total", path=path, status="499") == left + 1


def test_the_packages_leave_by_closing_their_streams(server):
    options = {"model": "any", "messages": user(FOREVER), "max_tokens": 10**6, "stream": True}
    with server.openai.chat.completions.create(**options) as one, server.anthropic.messages.create(**options) as other:
        next(one), next(other)
        server.wait_for(running=2)
    server.wait_for(running=0)


def test_a_client_may_leave_within_its_body(server):
    with server.sent(CHAT, b'{"mess', {"content-length": "100"}):
        server.wait_for(admitted=1)
    server.wait_for(admitted=0)


def test_a_stream_is_kept_alive_while_it_waits_and_may_leave_the_queue(server):
    with server.sent(CHAT, any_body(FOREVER, n=4)):
        server.wait_for(running=4)
        for path, keep_alive in KEEP_ALIVES.items():
            with server.sent(path, body_for(path, "Hi", stream=True)) as connection:
                lines = (line for line in connection.getresponse() if line.startswith(keep_alive))
                assert next(lines) == next(lines)
                server.wait_for(waiting=1)
            server.wait_for(waiting=0, running=4)


def test_a_client_that_does_not_read_stalls_nobody_and_is_dropped_in_the_end(model_path):
    flood = any_body(FOREVER, stream=True, logprobs=True, top_logprobs=20, n=8)
    with Server(model_path, "--max-sequences", "9", STALL_SECONDS="0.5") as server, server.sent(CHAT, flood):
        while not server.metric("qdequant_requests_total", status="499"):
            assert reply_to(server, "Hi") == DEFAULT_REPLY
        server.wait_for(running=0, admitted=0)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_a_client_that_never_ends_its_headers_is_dropped_but_not_one_that_waits_for_its_reply(model_path):
    with Server(model_path, STALL_SECONDS="0.5") as server, server.sent(CHAT, any_body(FOREVER)):
        server.wait_for(running=1)
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as silent:
            silent.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: loc")
            assert silent.recv(1) == b""
        assert server.metric("qdequant_sequences_running") == 1


@pytest.mark.slow
def test_a_slow_template_holds_up_no_other_request(model_path):
    template = model_path.with_suffix(".jinja")
    loops = "{% for a in range(rounds or 0) %}{% for b in range(rounds) %}{% endfor %}{% endfor %}"
    template.write_text(loops + "Flag: {% for message in messages %}{{ message.content }}{% endfor %}")
    slow = any_body("Hi", chat_template_kwargs={"rounds": 10**5})
    with Server(model_path, "--chat-template", template) as server, server.sent(CHAT, slow):
        server.wait_for(admitted=1)
        assert reply_to(server, "Hi") == DEFAULT_REPLY
        assert (server.last_prompt, server.metric("qdequant_sequences_admitted")) == ("Flag: Hi", 1)


def test_metrics_count_what_usage_says(server):
    names = "prompt_tokens_total", "cached_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
    reply_to(server, "Q" * 300)
    before = [server.metric(f"qdequant_{name}") for name in names]
    usage = server.call(CHAT, {"messages": user("Q" * 301), "n": 2}).json["usage"]
    expected = [usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"], 1]
    assert [server.metric(f"qdequant_{name}") - old for name, old in zip(names, before, strict=True)] == expected
    assert all(expected)


def test_sigterm_lets_requests_end_and_a_second_signal_ends_them(model_path):
    with Server(model_path, "--max-sequences", "2", STEP_SECONDS="0.002") as server:
        with (
            server.sent(CHAT, any_body(FOREVER, max_tokens=300)) as running,
            server.sent(CHAT, any_body(FOREVER, stream=True)) as endless,
        ):
            wait_until(
                lambda: server.metric("qdequant_sequences_admitted") + server.metric("qdequant_requests_total") == 2
            )
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not server.is_listening())
            assert json.load(running.getresponse())["choices"][0]["message"]["content"] == "x" * 300
            assert server.process.poll() is None
            server.process.send_signal(signal.SIGINT)
            assert b"the server was stopped" in endless.getresponse().read().splitlines()[-2]
        assert (server.process.wait(PATIENCE), server.log) == (0, "")


@pytest.mark.slow
def test_draining_has_a_time_limit(model_path):
    with Server(model_path, "--drain-timeout", "0.1") as server, server.sent(CHAT, any_body(FOREVER)) as endless:
        server.wait_for(running=1)
        server.process.terminate()
        assert (endless.getresponse().status, server.process.wait(PATIENCE)) == (503, 0)


def test_if_the_gpu_fails_requests_get_500_and_the_process_ends_with_an_error(model_path):
    options = {"model": "any", "messages": user(FOREVER), "max_tokens": 10**6, "stream": True}
    with Server(model_path) as server, server.sent(CHAT, any_body(FOREVER)) as bystander:
        chunks, events = server.openai.chat.completions.create(**options), server.anthropic.messages.create(**options)
        responses = server.openai.responses.create(model="any", input=FOREVER, stream=True)
        server.wait_for(running=4)
        assert server.call(CHAT, any_body(FAIL_DEVICE)).status == bystander.getresponse().status == 500
        with pytest.raises(openai.APIError, match="GPU has failed"):
            list(chunks)
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(events)
        assert list(responses)[-1].response.error.code == "server_error"
        assert server.process.wait(PATIENCE) == 1
        assert server.log == "qdequant: the GPU has failed: an illegal memory access was encountered\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the process's metrics")
def test_many_clients_of_which_a_tenth_leave_get_no_error_and_leave_memory_flat(model_path):
    def ask(number):
        path, leaves = list(KEEP_ALIVES)[number % 4], number % 10 == 0
        with server.sent(path, body_for(path, f"{number:0200}{FOREVER * leaves}", stream=True)) as connection:
            response = connection.getresponse()
            assert response.status == 200
            assert response.read(2000) if leaves else b'"error":{' not in response.read()

    with Server(model_path, "--capacity", "32768") as server, ThreadPoolExecutor(128) as clients:
        resident = []
        for first in range(0, 6000, 2000):
            list(clients.map(ask, range(first, first + 2000)))
            server.wait_for(admitted=0, running=0)
            resident.append(server.metric("process_resident_memory_bytes"))
        counts = [server.metric("qdequant_requests_total", status=status) for status in ("200", "499")]
        assert (counts, server.log) == ([5400, 600], "")
        assert resident[-1] - resident[-2] < 2000 * 2048
