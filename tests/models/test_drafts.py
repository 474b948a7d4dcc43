"""The layers that draft, driven without the engine: an MTP block against llama.cpp's, and a smaller model."""

import gguf
import numpy as np
import pytest
from gguf import TokenType

import qdequant
from qdequant.device import get_backend
from qdequant.files.gguf_file import model_of
from qdequant.models.building import build_decoder, read_config
from qdequant.models.drafts import load_draft, load_mtp
from qdequant.models.engine.shapes import StepShape, padded
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.delta_rule import ENTRY_FIELDS, Entries
from qdequant.models.layers.norm import JoinedNorms
from tests.models import bigram, bigram_mtp, samples
from tests.models.poison import poisoned_scratch
from tests.models.samples import CHAIN, MTP_BLOCK, MTP_SAMPLES, SAMPLES, TOKENS, VOCABULARY, recorded_mtp
from tests.models.test_architectures import TOLERANCE
from tests.models.test_glue import layer_of, normal, rms_norm  # noqa: F401
from tests.support import ON_GPU, poisoned, pretending, relative_error, to_device, to_host

NEXTN = f"{MTP_BLOCK}.nextn"
POSITIONS = len(TOKENS) if ON_GPU else 3
TENSORS = MTP_SAMPLES["qwen35_mtp"].tensors()


@pytest.fixture(autouse=True)
def poison(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with poisoned_scratch():
        yield


class Pair:
    """A target, and the drafter in its own file or in `draft`."""

    def __init__(self, path, draft=None):
        config, stored = read_config(model_of(path))
        self.target, self.loader = build_decoder(get_backend(), config, stored)
        target_bytes = self.loader.weights.nbytes
        if draft:
            self.drafter, weights = load_draft(self.loader, self.target, stored, model_of(draft))
            self._weights = [self.loader.weights, weights]
        else:
            self.drafter, self._weights = load_mtp(self.loader, self.target, stored), [self.loader.weights]
        self.drafter_bytes = sum(weights.nbytes for weights in self._weights) - target_bytes

    def start(self, bits=16):
        for weights in self._weights:
            weights.upload(get_backend(), progress=False)
        self._state, self._length = (
            StateStore(get_backend(), self.loader.states, 128, 1, 0, k_bits=bits, v_bits=bits),
            0,
        )
        self._state.start(0)
        return self

    def step(self, rows):
        """Plans the sequence's next rows, for any number of passes."""
        self._rows, self._shape = rows, StepShape(1, 1, 0) if rows == 1 else StepShape(padded(rows), 0, 1)
        self._state.reserve({0: rows}, self._shape)
        entry = {"rows": rows, "start": self._length}
        table = to_device(np.array([[entry.get(field, 0) for field in ENTRY_FIELDS]], np.int32))
        self._context = ForwardContext(
            Entries(table, self._shape.decodes), self._state.kv_cache, False, self._state.recurrent
        )
        self._length += rows

    def append(self, tokens, previous):
        self.drafter.append(*self._padded(tokens, previous), self._context)

    def forward(self, layers, tokens, previous=None):
        """The hidden states and the logits. An MTP block takes `previous`."""
        out = poisoned((self._shape.rows, layers.hidden_size), layers.hidden_dtype)
        layers.forward(*self._padded(tokens, previous), self._context, out)
        return to_host(out)[: self._rows], to_host(layers.logits(out))[: self._rows]

    def _padded(self, tokens, previous):
        padding = 0, self._shape.rows - self._rows
        yield to_device(np.pad(np.array(tokens, np.int32), padding))
        if previous is not None:
            yield to_device(
                np.pad(previous, (padding, (0, 0)), constant_values=np.nan).astype(self.target.hidden_dtype)
            )


def shifted(hidden):
    return np.concatenate([np.zeros_like(hidden[:1]), hidden[:-1]])


def first_drafts(pair, name, count):
    """The block's logits at the first positions, from llama.cpp's hidden states."""
    pair.step(count)
    return pair.forward(pair.drafter, TOKENS[:count], shifted(recorded_mtp(name, "hidden"))[:count])[1]


def assert_first_drafts_match(pair, name="qwen35_mtp", count=POSITIONS):
    found = first_drafts(pair.start(), name, count)
    assert relative_error(found, recorded_mtp(name, "first")[:count]) < TOLERANCE


@pytest.mark.parametrize("name", MTP_SAMPLES)
def test_a_block_has_the_logits_of_llama_cpp(name):
    assert_first_drafts_match(Pair(samples.write(name, "model.gguf")), name)


@pytest.mark.parametrize(("size", "gain", "dtype"), [(640, 3e4, "float32"), (5120, 1, "float16")])
def test_both_norms_come_side_by_side_at_real_sizes(layer_of, size, gain, dtype):  # noqa: F811
    (left, right), weights = normal(2, 3, size), normal(2, size) * np.float32([[1], [gain]])
    tensors, right = {"left.weight": weights[0], "right.weight": weights[1]}, right.astype(np.float16)
    norms = layer_of("gemma3", {"embedding_length": size}, lambda loader: JoinedNorms(loader, "left", "right"), tensors)
    found = to_host(norms(to_device(left), to_device(right)))
    assert found.dtype == dtype
    for half, values, weight in zip(np.hsplit(found, 2), (left, right), weights, strict=True):
        assert relative_error(half, rms_norm(values, weight)) < (4e-4 if dtype == "float16" else 1e-6)


def test_a_block_takes_the_states_of_the_model_whose_cache_it_shares():
    pair, name = Pair(samples.write("qwen35_mtp", "model.gguf")).start(), "qwen35_mtp"
    previous, start = np.zeros((1, 64)), 0
    for rows in [50, 1, 1, 28] if ON_GPU else [3, 1]:
        own = slice(start, start := start + rows)
        pair.step(rows)
        hidden, logits = pair.forward(pair.target, TOKENS[own])
        previous = np.concatenate([previous, hidden])
        _, drafts = pair.forward(pair.drafter, TOKENS[own], previous[own])
        assert relative_error(logits, samples.recorded_logits("qwen35")[own]) < TOLERANCE
        assert relative_error(drafts, recorded_mtp(name, "first")[own]) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "bits"),
    [("qwen35_mtp", 16), *ON_GPU * [("qwen35_mtp", 8), *((name, 16) for name in list(MTP_SAMPLES)[1:])]],
)
def test_drafts_follow_one_another_after_positions_that_were_only_appended(name, bits):
    """Each pass gives one more row its right state, and the rows past that one hold junk."""
    pair, previous = Pair(samples.write(name, "model.gguf")).start(bits), shifted(recorded_mtp(name, "hidden"))
    for own in slice(0, CHAIN.start - 1), slice(CHAIN.start - 1, CHAIN.start):
        pair.step(own.stop - own.start)
        pair.append(TOKENS[own], previous[own])
    pair.step(len(CHAIN))
    states = np.tile(previous[CHAIN.start], (len(CHAIN), 1))
    for row in range(len(CHAIN)):
        hidden, logits = pair.forward(pair.drafter, TOKENS[CHAIN.start : CHAIN.stop], states)
        assert relative_error(logits[row], recorded_mtp(name, "chain")[row]) < (TOLERANCE if bits == 16 else 5e-2)
        states[1:] = hidden[:-1]


def test_a_block_may_have_its_projections_fused():
    parts = [f"{MTP_BLOCK}.attn_{part}.weight" for part in "qkv"]
    tensors = dict.fromkeys(parts) | {f"{MTP_BLOCK}.attn_qkv.weight": np.vstack([TENSORS[name] for name in parts])}
    pair = Pair(samples.write("qwen35_mtp", "model.gguf", tensors=tensors)).start()
    previous = shifted(recorded_mtp("qwen35_mtp", "hidden"))
    pair.step(2)
    pair.append(TOKENS[:2], previous[:2])
    pair.step(1)
    _, logits = pair.forward(pair.drafter, TOKENS[2:3], previous[2:3])
    assert relative_error(logits, recorded_mtp("qwen35_mtp", "first")[2:3]) < TOLERANCE


def test_a_block_has_states_in_float32_where_its_model_does():
    """The block's input is then too large for float16, too."""
    gains = {"output_norm.weight": 2**15, f"{NEXTN}.enorm.weight": 2**17, f"{NEXTN}.hnorm.weight": 2**17}
    gains[f"{NEXTN}.eh_proj.weight"] = 2**-17
    pair = Pair(
        samples.write("qwen35_mtp", "model.gguf", tensors={name: TENSORS[name] * gains[name] for name in gains})
    )
    assert pair.drafter.hidden_dtype == pair.target.hidden_dtype == "float32"
    assert_first_drafts_match(pair)


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
def test_a_blocks_dependent_launches_wait_their_turn():
    with pretending(compute_capability=90, shared_bytes_per_block=232448):
        assert_first_drafts_match(Pair(samples.write("qwen35_mtp", "model.gguf")), count=1)


def test_a_block_in_its_own_file_needs_nothing_of_the_targets():
    others = {name: TENSORS[name][::-1].copy() for name in ("token_embd.weight", "output.weight", "output_norm.weight")}
    pair = Pair(samples.write("qwen35", "model.gguf", tensors=others), samples.write_mtp("qwen35_mtp", "mtp.gguf"))
    assert_first_drafts_match(pair)


EMBEDDING, HEAD = TENSORS["token_embd.weight"], TENSORS["output.weight"]
NEARLY_HEAD = np.append(HEAD.ravel()[:-1], np.float32(1)).reshape(HEAD.shape)
SAME_BYTES_IN_ANOTHER_TYPE = HEAD.astype(np.float16).view(np.uint8), gguf.GGMLQuantizationType.BF16


@pytest.mark.parametrize(
    ("in_target", "in_draft", "uploaded"),
    [
        ({}, {}, 0),
        ({}, {"output.weight": None}, 0),
        ({"output.weight": None}, {"output.weight": None}, 0),
        ({}, {f"{NEXTN}.embed_tokens.weight": EMBEDDING, f"{NEXTN}.shared_head_head.weight": HEAD}, 0),
        ({}, {"output.weight": NEARLY_HEAD}, HEAD.nbytes),
        ({}, {"output.weight": None, "token_embd.weight": NEARLY_HEAD}, HEAD.nbytes),
        ({"output.weight": HEAD.astype(np.float16)}, {"output.weight": SAME_BYTES_IN_ANOTHER_TYPE}, HEAD.nbytes // 2),
    ],
)
def test_no_copy_of_an_embedding_or_a_head_is_uploaded(in_target, in_draft, uploaded):
    own = Pair(samples.write("qwen35_mtp", "both.gguf"))
    block_bytes = sum(values.nbytes for name, values in TENSORS.items() if name.startswith(MTP_BLOCK))
    assert 0 <= own.drafter_bytes - block_bytes < 100  # RoPE's frequencies
    target = samples.write("qwen35", "model.gguf", tensors=in_target)
    pair = Pair(target, samples.write_mtp("qwen35_mtp", "mtp.gguf", tensors=in_draft))
    assert pair.drafter_bytes == own.drafter_bytes + uploaded


def test_a_block_without_a_head_has_that_of_a_tied_model():
    tied = {"output.weight": None, "token_embd.weight": HEAD, f"{NEXTN}.embed_tokens.weight": EMBEDDING}
    assert_first_drafts_match(Pair(samples.write("qwen35_mtp", "model.gguf", tensors=tied)))


@pytest.mark.parametrize(
    ("name", "has_key", "tensors"),
    [("qwen35", False, {}), ("qwen35", True, {}), ("qwen3", True, {f"{NEXTN}.enorm.weight": HEAD[0]})],
)
def test_a_model_may_have_no_block_or_none_that_is_implemented(name, has_key, tensors):
    metadata = {f"{name}.block_count": 3, f"{name}.nextn_predict_layers": 1} if has_key else {}
    pair = Pair(samples.write(name, "model.gguf", metadata=metadata, tensors=tensors))
    assert (pair.drafter, pair.drafter_bytes) == (None, 0)


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "message"),
    [
        ({}, {f"{NEXTN}.eh_proj.weight": None}, qdequant.FormatError, "lacks the tensor blk.2.nextn.eh_proj.weight"),
        ({}, {f"{NEXTN}.shared_head_head.weight": HEAD[1:]}, qdequant.FormatError, r"96 x 64, found \(95, 64\)"),
        ({}, {f"{NEXTN}.other.weight": HEAD[0]}, NotImplementedError, "blk.2.nextn.other.weight has no part"),
        ({}, {f"{NEXTN}.shared_head_norm.weight": 1e6 * HEAD[0]}, NotImplementedError, "head_norm.* must fit float16"),
        ({"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 2}, {}, NotImplementedError, "only as 1, found 2"),
    ],
)
def test_a_malformed_block_is_refused_only_where_it_is_wanted(metadata, tensors, error, message, backend):
    path = samples.write("qwen35_mtp", "model.gguf", metadata=metadata, tensors=tensors)
    build_decoder(backend, *read_config(model_of(path)))
    with pytest.raises(error, match=message):
        Pair(path)
    draft = samples.write_mtp("qwen35_mtp", "mtp.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(error, match=rf"in the draft \S*mtp.gguf: .*{message}"):
        Pair(samples.write("qwen35", "target.gguf"), draft)


def test_a_block_alone_is_no_model():
    with pytest.raises(ValueError, match=r"mtp\.gguf must be a model, found only a block .* give it as the draft"):
        qdequant.Model(samples.write_mtp("qwen35_mtp", "mtp.gguf"))


WORDS = [f"w{token}" for token in range(VOCABULARY - 2)]


def tokenizer(*last, kind=TokenType.CONTROL):
    """The keys of a vocabulary of WORDS, and then those tokens."""
    kinds = [int(TokenType.NORMAL)] * len(WORDS) + [int(kind)] * len(last)
    keys = {"model": "gpt2", "tokens": [*WORDS, *last], "token_type": kinds}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def resized(name, rows):
    """A sample's embedding and head, for a vocabulary of that size."""
    own = SAMPLES[name].tensors()
    names = [key for key in ("token_embd.weight", "output.weight") if key in own]
    return {key: np.resize(own[key], (rows, own[key].shape[1])) for key in names}


@pytest.mark.parametrize(
    ("target", "metadata", "tensors", "message"),
    [
        ("qwen35moe", {}, {}, "architecture of .*model.gguf, qwen35moe, found qwen35"),
        ("qwen35", {"qwen35.embedding_length": 32}, {"token_embd.weight": HEAD[:, :32]}, "hidden size .* 64, found 32"),
        ("qwen35", tokenizer("<a>"), resized("qwen35", 95), "vocabulary size of .*model.gguf, 96, found 95"),
        ("qwen35", tokenizer("a", "b", kind=TokenType.NORMAL), {}, "token 94 is '<a>', found 'a'"),
    ],
)
def test_a_block_for_another_model_is_refused(target, metadata, tensors, message):
    draft = samples.write_mtp("qwen35_mtp", "mtp.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(ValueError, match=rf"the draft \S*mtp.gguf must have the .*{message}"):
        Pair(samples.write(target, "model.gguf", metadata=tokenizer("<a>", "<b>")), draft)


def test_a_block_of_another_family_is_refused():
    layers = dict.fromkeys(name for name in SAMPLES["qwen3"].tensors() if name.startswith("blk.0."))
    draft = samples.write("qwen3", "mtp.gguf", metadata={"qwen3.nextn_predict_layers": 1}, tensors=layers)
    with pytest.raises(NotImplementedError, match=r"must be one of qwen3next, qwen35, .* found 'qwen3'"):
        Pair(samples.write("qwen3", "model.gguf"), draft)


@pytest.mark.parametrize(
    ("target", "draft"), [("llama", "qwen2"), *ON_GPU * [("gemma3", "gpt-oss"), ("qwen35moe", "qwen35")]]
)
def test_a_smaller_model_runs_beside_its_target(target, draft):
    pair, start = Pair(samples.write(target, "model.gguf"), samples.write(draft, "draft.gguf")).start(), 0
    for rows in [50, 1, 29] if ON_GPU else [2, 1]:
        own = slice(start, start := start + rows)
        pair.step(rows)
        for name, layers in (draft, pair.drafter), (target, pair.target):
            assert relative_error(pair.forward(layers, TOKENS[own])[1], samples.recorded_logits(name)[own]) < TOLERANCE


def test_a_model_with_a_block_drafts_as_a_model():
    pair = Pair(samples.write("llama", "model.gguf"), samples.write("qwen35_mtp", "draft.gguf"))
    assert type(pair.drafter) is type(pair.target)


def test_a_token_past_a_drafts_embedding_acts_as_its_last():
    """The draft's head is that same matrix, and gains no rows."""
    name, rows = "llama-experts", VOCABULARY + 32
    target = samples.write("llama", "model.gguf", metadata=tokenizer("<a>", "<b>"), tensors=resized("llama", rows))
    pair = Pair(target, samples.write(name, "draft.gguf", metadata=tokenizer("<a>", "<b>"))).start()
    pair.step(2)
    last, past = (pair.forward(pair.drafter, [TOKENS[0], token])[1] for token in (VOCABULARY - 1, rows - 1))
    assert relative_error(last[0], samples.recorded_logits(name)[0]) < TOLERANCE
    assert np.isfinite(past).all()
    np.testing.assert_array_equal(past, last)


def pair_of(target_keys, draft_keys, draft_rows):
    draft = samples.write("llama", "draft.gguf", metadata=draft_keys, tensors=resized("llama", draft_rows))
    return Pair(samples.write("llama", "model.gguf", metadata=target_keys), draft)


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        (tokenizer("<a>"), 95),
        (tokenizer("<a>", "<b>", *["padding"] * 200, kind=TokenType.UNUSED), 296),
        (tokenizer("<a>", "a tool", kind=TokenType.USER_DEFINED), 96),
        (tokenizer("<unused0>", "<b>", "[PAD96]", kind=TokenType.NORMAL), 97),
        ({}, 96),
    ],
)
def test_a_drafts_special_tokens_and_padding_may_differ(keys, rows):
    assert pair_of(tokenizer("<a>", "<b>"), keys, rows).drafter.vocab_size == rows


@pytest.mark.parametrize(
    ("keys", "rows", "message"),
    [
        (tokenizer("a", "c", kind=TokenType.NORMAL), 96, "in which token 95 is 'b', found 'c'"),
        (tokenizer("a", "<b>"), 96, "in which token 95 is 'b', found '<b>'"),
        (tokenizer("a"), 95, "in which token 95 is 'b', found absent"),
        (tokenizer("a", "b", "c", kind=TokenType.NORMAL), 97, "in which token 96 is absent, found 'c'"),
        ({}, 95, "96, found 95"),
    ],
)
def test_a_draft_with_another_vocabulary_is_refused(keys, rows, message):
    with pytest.raises(ValueError, match=rf"draft\.gguf must have the vocabulary (size )?of \S*model\.gguf, {message}"):
        pair_of(tokenizer("a", "b", kind=TokenType.NORMAL), keys, rows)


def test_the_bigram_block_is_right_only_with_the_right_state():
    with bigram_mtp.without_layers():
        pair = Pair(bigram_mtp.write("model.gguf", wrong_after=bigram.ids("C"))).start()
    tokens = bigram.ids("ABCA")
    pair.step(len(tokens))
    hidden, logits = pair.forward(pair.target, tokens)
    np.testing.assert_array_equal(logits, bigram.TABLE[tokens])
    states, drafts = pair.forward(pair.drafter, tokens, shifted(hidden))
    np.testing.assert_array_equal(states[1:], hidden[1:])
    assert (drafts.argmax(axis=1) == logits.argmax(axis=1)).tolist() == [False, True, False, True]
    _, drafts = pair.forward(pair.drafter, tokens, hidden)
    assert not (drafts.argmax(axis=1) == logits.argmax(axis=1)).any()
