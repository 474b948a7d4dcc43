import io
import itertools
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from qdequant.cli import run as command
from qdequant.kvcache.variant import WIDTHS
from tests.models import samples
from tests.support import ROOT

CONTEXT = 40
# Each byte is the token of its own number.
BYTES = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["▁" if byte == 32 else f"<0x{byte:02X}>" for byte in range(256)],
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.chat_template": "{% for message in messages %}{{ message.role[0] }}:{{ message.content }};{% endfor %}",
    "llama.context_length": CONTEXT,
}


class FakeModel:
    """Stands for the class and its instance. Each reply is the next of `replies`, an iterable of bytes."""

    def __init__(self):
        self.replies, self.loads, self.prompts, self.open_calls = [], [], [], 0

    def __call__(self, file, **options):
        self.loads.append(options)
        return self

    def generate(self, prompts, **options):
        (ids,), self.options = prompts, options
        self.prompts.append(bytes(ids).decode())
        assert not self.open_calls  # which would hold the only seat
        self.open_calls += 1
        try:
            yield from ((0, token) for token in itertools.islice(self.replies.pop(0), CONTEXT - len(ids)))
        finally:
            self.open_calls -= 1


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(command, "Model", FakeModel())
    return command.Model


@pytest.fixture
def path(tmp_path):
    return samples.write("llama", tmp_path / "m.gguf", metadata=BYTES)


@pytest.fixture
def stdin(monkeypatch):
    def give(text, is_terminal):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        sys.stdin.isatty = lambda: is_terminal

    return give


def with_ctrl_c(presses):
    yield from b"Onc"
    for _ in range(presses):
        signal.raise_signal(signal.SIGINT)
    yield from b"e upon a time"


@pytest.fixture
def usual_ctrl_c():
    """A background job inherits it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_real_model_continues_as_llama_cpp_does(run, tmp_path):
    letters = [chr(0x410 + token) for token in range(samples.VOCABULARY)]
    path = samples.write("llama", tmp_path / "m.gguf", metadata=BYTES | {"tokenizer.ggml.tokens": letters})
    status, out, err = run("run", path, "-n", 1, "-p", "".join(letters[token] for token in samples.TOKENS[:3]))
    assert (status, out) == (0, letters[samples.recorded_logits("llama")[2].argmax()])
    assert err.startswith("prompt: 3 tokens, ")


def test_flags_reach_the_model(run, fake, path):
    fake.replies = [b"", b""]
    run("run", path, "-p", "a")
    assert fake.options == {"max_tokens": None, "temperature": 0, "seed": None}
    run(
        "run",
        path,
        "-p",
        "a",
        "--chat",
        "-n",
        5,
        "--temp",
        0.5,
        "--seed",
        7,
        "--k-bits",
        16,
        "--v-bits",
        3,
        "--capacity",
        9,
    )
    assert fake.options == {"max_tokens": 5, "temperature": 0.5, "seed": 7}
    assert fake.prompts == ["a", "u:a;"]
    common = {"capacity": CONTEXT, "max_sequences": 1, "progress": False}
    assert fake.loads == [common | {"k_bits": 8, "v_bits": 8}, common | {"k_bits": 16, "v_bits": 3, "capacity": 9}]


def test_the_widths_are_those_of_the_cache(run):
    assert [bits for bits in range(18) if run("run", "absent.gguf", "--k-bits", bits).status != 2] == list(WIDTHS)


def test_a_terminal_gets_a_progress_bar(run, fake, path, monkeypatch):
    fake.replies = [b""]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run("run", path, "-p", "a")
    assert fake.loads[0]["progress"]


@pytest.mark.parametrize(
    ("reply", "decoding"), [(b"", "0 tokens"), (b"a", "1 token"), (b"abc", "3 tokens, 4.0 tokens/s")]
)
def test_speeds(run, fake, path, monkeypatch, reply, decoding):
    monkeypatch.setattr(command, "time", SimpleNamespace(perf_counter=iter([10, 12, 12.25, 12.5, 20]).__next__))
    fake.replies = [reply]
    assert run("run", path, "-p", "Hello") == (
        0,
        reply.decode(),
        f"prompt: 5 tokens, 2.5 tokens/s; decoding: {decoding}\n",
    )


def test_text_is_printed_as_it_comes(run, fake, path, capsys):
    seen = []

    def reply():
        for token in "aé".encode():
            yield token
            seen.append(capsys.readouterr().out)

    fake.replies = [reply()]
    run("run", path, "-p", "a")
    assert seen == ["a", "", "é"]


def test_only_a_terminal_gets_control_characters_as_escapes(run, fake, path, monkeypatch):
    reply = "\x1b[2J\x9b\r\a\x7f\t👩‍🚀\n"
    fake.replies = [reply.encode()] * 2
    assert run("run", path, "-p", "a").out == reply
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("run", path, "-p", "a").out == "\\x1b[2J\\x9b\\r\\x07\\x7f\t👩‍🚀\n\n"


def test_piped_stdin_is_one_prompt(run, fake, path, stdin):
    fake.replies = [b"c", b"c"]
    for flags in [], ["--chat"]:
        stdin("a\nb\n", is_terminal=False)
        assert run("run", path, *flags).out == "c"
    assert fake.prompts == ["a\nb\n", "u:a\nb\n;"]


def test_a_chat_remembers_its_turns(run, fake, path, stdin):
    stdin("Hi\n\nMore\n", is_terminal=True)
    fake.replies = [b"Yes", b"No"]
    assert run("run", path)[:2] == (0, "Yes\nNo\n")
    assert fake.prompts == ["u:Hi;", "u:Hi;a:Yes;u:More;"]


@pytest.mark.usefixtures("usual_ctrl_c")
def test_ctrl_c_ends_only_the_reply_of_a_chat(run, fake, path, stdin):
    stdin("Hi\nMore\n", is_terminal=True)
    fake.replies = [with_ctrl_c(presses=1), b"No"]
    assert run("run", path)[:2] == (0, "Once\nNo\n")
    assert fake.prompts[1] == "u:Hi;a:Once;u:More;"


@pytest.mark.usefixtures("usual_ctrl_c")
@pytest.mark.parametrize(("flags", "presses"), [([], 2), (["-p", "a"], 1)])
def test_ctrl_c_ends_the_command_otherwise(run, fake, path, stdin, flags, presses):
    stdin("Hi\nMore\n", is_terminal=True)
    fake.replies = [with_ctrl_c(presses)]
    status, out, _ = run("run", path, *flags)
    assert (status, out.strip()) == (130, "Onc")


def test_a_message_beyond_the_context_loses_nothing(run, fake, path, stdin):
    stdin(f"Hi\n{'x' * 26}\nMore\n", is_terminal=True)
    fake.replies = [b"Yes", b"No"]
    status, _, err = run("run", path)
    assert (status, fake.prompts) == (0, ["u:Hi;", "u:Hi;a:Yes;u:More;"])
    assert "the chat has 40 tokens, so no reply fits in the context of 40. The message was not sent" in err


def test_a_full_context_is_reported(run, fake, path):
    fake.replies = [b"long"]
    status, out, err = run("run", path, "-p", "x" * (CONTEXT - 1))
    assert (status, out) == (0, "l")
    assert "the context of 40 tokens is full" in err
    run("run", path, "-p", "x" * CONTEXT).assert_failed("the prompt has 40 tokens, so no reply fits")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-n 0", "must be at least 1, found 0"),
        ("-n many", "'many'"),
        ("--temp -1", "found -1"),
        ("--temp nan", "found nan"),
        ("--seed -1", "found -1"),
        (f"--seed {2**64}", f"found {2**64}"),
        ("--v-bits 9", "invalid choice"),
    ],
)
def test_bad_flags_are_usage_errors(run, flags, cause):
    status, out, err = run("run", "absent.gguf", *flags.split())
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"general.architecture": "mamba"}, ["-p", "a"], "found 'mamba'"),
        ({"tokenizer.ggml.model": "none"}, ["-p", "a"], "the file has no vocabulary"),
        ({"tokenizer.ggml.model": "none"}, [], "the file has no vocabulary"),
        ({"tokenizer.chat_template": None}, ["-p", "a", "--chat"], "the file has no chat template"),
        ({"tokenizer.chat_template": None}, [], "give it a text to continue with -p"),
        ({"tokenizer.chat_template": "{% for %}"}, [], "template is broken"),
        ({}, ["-p", ""], "the prompt is empty"),
    ],
)
def test_what_cannot_work_is_reported_before_the_weights_load(run, fake, tmp_path, stdin, changes, flags, cause):
    stdin("Hi\n", is_terminal=True)
    run("run", samples.write("llama", tmp_path / "m.gguf", metadata=BYTES | changes), *flags).assert_failed(cause)
    assert not fake.loads


def test_a_missing_extra_is_reported_before_the_weights_load(run, fake, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    metadata = BYTES | {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}
    path = samples.write("llama", tmp_path / "m.gguf", metadata=metadata)
    run("run", path, "-p", "a").assert_failed("pip install 'qdequant[text]'")
    assert not fake.loads


def test_logits_that_are_not_finite_give_one_line(run, fake, path):
    def reply():
        yield from b"a"
        raise FloatingPointError("not finite")

    fake.replies = [reply()]
    assert run("run", path, "-p", "a") == (1, "a", "qdequant: not finite\n")


def test_other_commands_do_not_import_the_models():
    script = "import sys, qdequant.cli; print('qdequant.models' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
