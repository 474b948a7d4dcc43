import codecs
import io
import itertools
import os
import signal
import subprocess
import sys
import time
from threading import Thread
from types import SimpleNamespace

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input.typeahead import clear_typeahead

from qdequant.cli import main
from qdequant.cli import run as command
from qdequant.kvcache.variant import WIDTHS
from qdequant.models.completion import Completion
from tests.models import samples, vocabularies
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
        self.replies, self.loads, self.prompts, self.open_requests = [], [], [], 0
        self.on_load, self.context, self.cached_tokens, self.drafts = lambda: None, CONTEXT, 0, (0, 0)
        self.stats, self.lookups = SimpleNamespace(expert_hits=50, expert_misses=50), (0, 0)

    def __call__(self, file, **options):
        self.loads.append(options)
        self.on_load()
        return self

    def submit(self, ids, **options):
        self.options = {name: value for name, value in options.items() if value is not None}
        self.prompts.append(bytes(ids).decode())
        assert not self.open_requests  # which would hold the only slot
        self.open_requests += 1
        self.stats = SimpleNamespace(expert_hits=50 + self.lookups[0], expert_misses=50 + self.lookups[1])
        return FakeRequest(self, ids)


class FakeRequest:
    def __init__(self, model, ids):
        self.model, self.ids = model, ids

    def __iter__(self):
        decode = codecs.getincrementaldecoder("utf-8")().decode
        for token in itertools.islice(self.model.replies.pop(0), self.model.context - len(self.ids)):
            yield SimpleNamespace(tokens=[token], text=decode(bytes([token])))

    def cancel(self):
        self.model.open_requests -= 1

    def result(self):
        return Completion([], "", "stop", len(self.ids), self.model.cached_tokens, None, None, *self.model.drafts)


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(command, "Model", FakeModel())
    return command.Model


@pytest.fixture
def path(tmp_path):
    return samples.write("llama", tmp_path / "m.gguf", metadata=BYTES)


@pytest.fixture(autouse=True)
def pipe(monkeypatch):
    """Gives stdin its bytes, under a locale that is not UTF-8. It starts empty."""

    def give(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "latin-1", newline="\n"))

    give(b"")
    return give


@pytest.fixture
def keyboard(monkeypatch, fake):
    """Makes stdin a terminal, at which keys are typed while the model loads, and then Ctrl-D."""
    termios = pytest.importorskip("termios")
    outer, inner = os.openpty()

    def type_keys(keys, then=""):
        """`then` waits for the editor to show an unsent question mark, since keys typed ahead have no history."""

        def press():
            os.write(outer, keys.encode(errors="surrogateescape"))
            while then and not (session.app and session.app.current_buffer.text == "?"):
                time.sleep(0.01)
            os.write(outer, f"{then}\x04".encode())

        fake.on_load = Thread(target=press, daemon=True).start

    with open(inner, encoding="utf-8") as terminal, create_app_session() as session:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", terminal)
        modes = termios.tcgetattr(terminal)
        yield type_keys
        assert termios.tcgetattr(terminal) == modes
        clear_typeahead(session.input)  # which the library keeps for the next terminal of this number
    os.close(outer)


def with_ctrl_c():
    yield from b"Once"
    signal.raise_signal(signal.SIGINT)
    yield from b" upon a time"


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
    assert fake.options == {"temperature": 0}
    flags = "--chat -n 5 --temp 0.5 --seed 7 --top-k 4 --top-p 0.9 --min-p 0.1 --k-bits 16 --v-bits 3 --capacity 9"
    run(
        "run",
        path,
        "-p",
        "a",
        *flags.split(),
        "--no-prefix-cache",
        "--speculate",
        "none",
        "--draft",
        "d.gguf",
        "--prompt-precision",
        "int8",
    )
    assert fake.options == {"max_tokens": 5, "temperature": 0.5, "seed": 7, "top_k": 4, "top_p": 0.9, "min_p": 0.1}
    assert fake.prompts == ["a", "u:a;"]
    usual = {"capacity": CONTEXT, "max_sequences": 1, "k_bits": 8, "v_bits": 8, "prefix_cache": True, "progress": False}
    usual |= {
        "chat_template": None,
        "speculate": "auto",
        "draft": None,
        "prompt_precision": "auto",
        "expert_cache": None,
        "adapter": None,
    }
    given = {"k_bits": 16, "v_bits": 3, "capacity": 9, "prefix_cache": False, "speculate": None, "draft": "d.gguf"}
    given["prompt_precision"] = "int8"
    assert fake.loads == [usual, usual | given]


def test_an_adapter_may_have_a_scale(run, fake, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step:100").touch()
    whole = dict.fromkeys(["a.gguf", "hf.co/a/b:F16", "step:100", "7"], 1)
    fake.replies = [b""] * 6
    for text in *whole, "a.gguf:-0.5", "hf.co/a/b:F16:2":
        run("run", path, "-p", "a", "--adapter", text)
    assert [load["adapter"] for load in fake.loads] == [*whole.items(), ("a.gguf", -0.5), ("hf.co/a/b:F16", 2)]


@pytest.mark.parametrize("command", ["run", "serve"])
def test_a_second_adapter_is_refused(command, path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, str(path), "--adapter", "a.gguf", "--adapter", "b.gguf"])
    assert "--adapter: may be given once" in capsys.readouterr().err


def test_a_system_message_and_no_thinking_reach_the_template(run, fake, tmp_path, keyboard):
    template = BYTES["tokenizer.chat_template"] + "{{ enable_thinking }}"
    path = samples.write("llama", tmp_path / "m.gguf", metadata=BYTES | {"tokenizer.chat_template": template})
    fake.replies = [b"", b"", b"b", b""]
    run("run", path, "-p", "a", "--system", "Be")
    run("run", path, "-p", "a", "--no-thinking")
    keyboard("a\nc\n")
    run("run", path, "--system", "Be", "--no-thinking")
    assert fake.prompts == ["s:Be;u:a;", "u:a;False", "s:Be;u:a;False", "s:Be;u:a;a:b;u:c;False"]


def test_a_template_from_a_file_replaces_the_models(run, fake, path, tmp_path):
    (template := tmp_path / "own.jinja").write_text(source := "({{ messages[0].content }})")
    fake.replies = [b""]
    run("run", path, "--chat", "-p", "a", "--chat-template", template)
    assert (fake.prompts, fake.loads[0]["chat_template"]) == (["(a)"], source)


def test_cached_tokens_are_told_apart(run, fake, path):
    fake.replies, fake.cached_tokens = [b""], 3
    assert run("run", path, "-p", "Hello").err.startswith("prompt: 2 tokens after 3 cached, ")


def test_accepted_drafts_are_reported(run, fake, path):
    fake.replies, fake.drafts = [b""], (1200, 7)
    assert run("run", path, "-p", "Hello").err.endswith("; 7 of 1,200 drafts accepted\n")


def test_the_expert_cache_has_a_size_and_a_hit_rate_for_the_reply(run, fake, path):
    fake.replies, fake.lookups = [b""], (7, 1)
    told = run("run", path, "-p", "Hello", "--expert-cache", "1.5GB").err
    assert told.endswith("; 87.5% of the experts were in the GPU's cache\n")
    assert fake.loads[0]["expert_cache"] == 1_500_000_000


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


def test_a_pipe_gets_utf8_whatever_the_locale(run, fake, path, monkeypatch):
    fake.replies, out = ["é🦙".encode()], io.TextIOWrapper(io.BytesIO(), "ascii")
    with monkeypatch.context() as piping:
        piping.setattr(sys, "stdout", out)
        run("run", path, "-p", "a")
    assert out.buffer.getvalue().decode() == "é🦙"


def test_piped_stdin_is_one_prompt(run, fake, path, pipe):
    fake.replies = [b"c", b"c"]
    for flags in [], ["--chat"]:
        pipe(b"a\nb\n")
        assert run("run", path, *flags).out == "c"
    assert fake.prompts == ["a\nb\n", "u:a\nb\n;"]


@pytest.mark.parametrize(
    ("piped", "flags", "prompt"),
    [
        ("notes\n", ["-p", "Sum up"], "notes\n Sum up"),
        ("notes", ["-p", "Sum up", "--chat"], "u:notes Sum up;"),
        ("notes", ["-p", ""], "notes"),
        ("\ufeffé\ufeff", [], "é\ufeff"),
        ("\ufeff", ["-p", "\ufeffé"], "é"),
    ],
)
def test_what_is_piped_leads_the_prompt_and_neither_keeps_a_byte_order_mark(
    run, fake, path, pipe, piped, flags, prompt
):
    pipe(piped.encode())
    fake.replies = [b""]
    assert (run("run", path, *flags).status, fake.prompts) == (0, [prompt])


@pytest.mark.parametrize(
    ("piped", "flags", "cause"),
    [
        (b"a\ncaf\xe9", [], "stdin must be UTF-8 text, found the byte 0xe9 in line 2"),
        ("a".encode("utf-16"), ["-p", "a"], "stdin must be UTF-8 text, found the byte 0xff in line 1"),
        (b"", ["-p", "caf\udce9"], "the prompt must be UTF-8 text, found the byte 0xe9"),
        (b"a" * 241, [], "stdin has more than 240 characters, which cannot fit in the context"),
        (b"\xef\xbb\xbf", [], "the prompt is empty"),
    ],
    ids=["Latin-1", "UTF-16", "an argument", "too long", "only a mark"],
)
def test_bad_input_is_named_before_the_weights_load(run, fake, path, pipe, piped, flags, cause):
    pipe(piped)
    run("run", path, *flags).assert_failed(cause)
    assert not fake.loads


def test_a_closed_stdin_matters_only_without_a_prompt(run, fake, path, monkeypatch):
    with open(os.open(os.devnull, os.O_WRONLY), encoding="utf-8") as as_under_nohup:  # noqa: PTH123
        for closed in None, as_under_nohup:
            monkeypatch.setattr(sys, "stdin", closed)
            fake.replies = [b"b"]
            assert run("run", path, "-p", "a")[:2] == (0, "b")
            run("run", path).assert_failed("stdin is closed")


def test_a_closed_stdout_is_named_and_a_closed_stderr_loses_only_the_speeds(run, fake, path, monkeypatch):
    fake.replies = [b"b"]
    with monkeypatch.context() as closing:
        closing.setattr(sys, "stdout", None)
        run("run", path, "-p", "a").assert_failed("stdout is closed")
    with monkeypatch.context() as closing:
        closing.setattr(sys, "stderr", None)
        assert run("run", path, "-p", "a") == (0, "b", "")


def test_above_a_temperature_of_0_the_cuts_are_the_files(run, fake, tmp_path):
    advice = {"general.sampling.top_k": 20, "general.sampling.top_p": 0.5, "general.sampling.temp": 0.7}
    path = samples.write("llama", tmp_path / "m.gguf", metadata=BYTES | advice)
    fake.replies = [b""] * 3
    run("run", path, "-p", "a")
    assert fake.options == {"temperature": 0}
    run("run", path, "-p", "a", "--temp", 2)
    assert fake.options == {"temperature": 2, "top_k": 20, "top_p": 0.5}
    run("run", path, "-p", "a", "--temp", 2, "--top-k", 0)
    assert fake.options == {"temperature": 2, "top_k": sys.maxsize, "top_p": 0.5}


def test_a_terminal_is_not_read_if_a_prompt_is_given(run, fake, path, keyboard):
    keyboard("Hi\n")
    fake.replies = [b"b"]
    assert (run("run", path, "-p", "a").out, fake.prompts) == ("b", ["a"])


def test_a_chat_has_editing_and_history_and_takes_a_paste_whole(run, fake, tmp_path, keyboard):
    left, up, backspace, long = "\x1b[D", "\x1b[A", "\x7f", "🦙" * 1100
    keyboard(f"{long}\nacd{backspace}{left}b\n\x1b[200~two\nlines\x1b[201~\n?", then=f"{up}{up}{up}!\n")
    fake.replies, fake.context = [b""] * 4, 9000
    path = samples.write("llama", tmp_path / "m.gguf", metadata=BYTES | {"llama.context_length": fake.context})
    assert run("run", path).status == 0
    assert fake.prompts[-1] == f"u:{long};a:;u:abc;a:;u:two\nlines;a:;u:abc!;"


def test_a_typed_message_that_is_not_utf8_is_not_sent(run, fake, path, keyboard):
    keyboard("caf\udce9 \nHi\n")
    fake.replies = [b""]
    assert "a message must be UTF-8 text, found the byte 0xe9" in run("run", path).err
    assert fake.prompts == ["u:Hi;"]


def test_a_chat_remembers_its_turns(run, fake, path, keyboard):
    keyboard("Hi\n\nMore\n")
    fake.replies = [b"Yes", b"No"]
    assert run("run", path)[:2] == (0, "Yes\nNo\n")
    assert fake.prompts == ["u:Hi;", "u:Hi;a:Yes;u:More;"]


@pytest.mark.usefixtures("usual_ctrl_c")
def test_ctrl_c_ends_only_the_reply_of_a_chat(run, fake, path, keyboard):
    keyboard("Hi\nMore\n")
    fake.replies = [with_ctrl_c(), b"No"]
    assert run("run", path)[:2] == (0, "Once\nNo\n")
    assert fake.prompts[1] == "u:Hi;a:Once;u:More;"


@pytest.mark.usefixtures("usual_ctrl_c")
def test_ctrl_c_ends_the_command_otherwise(run, fake, path):
    fake.replies = [with_ctrl_c()]
    assert (run("run", path, "-p", "a")[:2], fake.open_requests) == ((130, "Once"), 0)


def test_a_message_beyond_the_context_loses_nothing(run, fake, path, keyboard):
    keyboard(f"Hi\n{'x' * 26}\nMore\n")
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
        ("--top-k -1", "found -1"),
        ("--min-p 2", "found 2"),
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
        ({"tokenizer.chat_template": "rwkv-world"}, [], "found 'rwkv-world'"),
        ({"general.sampling.top_p": "high"}, ["--temp", 1], "general.sampling.top_p must be a finite number"),
        ({}, ["-p", ""], "the prompt is empty"),
    ],
)
def test_what_cannot_work_is_reported_before_the_weights_load(run, fake, tmp_path, keyboard, changes, flags, cause):
    keyboard("Hi\n")
    run("run", samples.write("llama", tmp_path / "m.gguf", metadata=BYTES | changes), *flags).assert_failed(cause)
    assert not fake.loads


def test_a_missing_line_editor_names_the_extra(run, fake, path, keyboard, monkeypatch):
    with monkeypatch.context() as removing:
        removing.setitem(sys.modules, "prompt_toolkit", None)
        run("run", path).assert_failed("text needs prompt_toolkit: pip install 'qdequant[text]'")
    assert not fake.loads


def test_a_missing_extra_is_reported_before_the_weights_load(run, fake, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    metadata = BYTES | {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}
    path = samples.write("llama", tmp_path / "m.gguf", metadata=metadata)
    run("run", path, "-p", "a").assert_failed("pip install 'qdequant[text]'")
    assert not fake.loads


def test_a_doubtful_vocabulary_gets_one_line(run, fake, tmp_path):
    fake.replies = [b""]
    path = samples.write("llama", tmp_path / "m.gguf", metadata=vocabularies.changed("qwen2", pre=None))
    assert run("run", path, "-p", "a").err.startswith("qdequant: warning: tokenizer.ggml.pre names no pre-tokenizer")


def test_logits_that_are_not_finite_give_one_line(run, fake, path):
    def reply():
        yield from b"a"
        raise FloatingPointError("not finite")

    fake.replies = [reply()]
    assert run("run", path, "-p", "a") == (1, "a", "qdequant: not finite\n")


def test_other_commands_do_not_import_the_models():
    script = "import sys, qdequant.cli; print('qdequant.models' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
