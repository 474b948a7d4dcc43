"""A chat template is code from a file: its time and memory are bounded, and a bad one harms no later call."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from qdequant.models.text import Text, template, workers
from tests.models.vocabularies import vocabulary
from tests.support import ROOT

ECHO = "{{ messages[0].content }}"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds a process's memory")


def render(source, content="a"):
    text = Text(vocabulary("qwen2") | {"tokenizer.chat_template": source})
    return text.decode(text.chat_prompt([{"role": "user", "content": content}]))


def doubling(expression, start="'ab'"):
    loop = f"{{% for _ in range(28) %}}{{% set n.x = {expression} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}"


@on_linux
@pytest.mark.parametrize(
    "source",
    [
        "{% set x = 'a' * 10**10 %}",
        "{% set x = 'a' | center(300000000) %}",
        "{% set x = 'a\nb' | indent(300000000) %}",
        "{% set x = range(300) | join('a' * 1000000) %}",
        "{% set x = '%300000000s' | format('a') %}",
        "{% set x = '{:300000000}'.format('a') %}",
        "{% set x = ('a' * 20000).replace('a', 'b' * 20000) %}",
        doubling("n.x ~ n.x"),
        doubling("n.x + n.x", "[1]"),
    ],
)
def test_memory_is_bounded(source):
    with pytest.raises(ValueError, match="template is unsafe: it needs more than 256 MiB"):
        render(source + ECHO)


@on_linux
def test_memory_is_bounded_under_a_lower_limit_of_the_users():
    source = doubling("n.x ~ n.x")
    request = json.dumps({"source": source, "variables": {}, "seconds": 10, "bytes": 2**40, "characters": 9})
    worker = [sys.executable, "-P", ROOT / "qdequant/models/text/worker_main.py", template._SCRIPT]
    command = ["sh", "-c", 'ulimit -v 150000 && exec "$@"', "sh", *worker]
    assert subprocess.check_output(command, input=request, text=True) == '["memory", ""]\n'


def test_a_prompt_is_bounded_by_the_size_of_its_messages():
    with pytest.raises(ValueError, match="template is unsafe: its prompt is too large"):
        render("{{ 'a' * 2000000 }}" + ECHO)
    long = [{"role": "user", "content": "a" * 2000000}]
    assert template.Renderer(ECHO)(long) == long[0]["content"]


@pytest.mark.parametrize(
    "source",
    [
        "{% set many = range(99999) %}{% for a in many %}{% for b in many if false %}{% endfor %}{% endfor %}",
        "{{ 7 ** 99999999 > 0 }}",
        "{{ ([[0] * 999] * 99999) | sum(start=[]) | length }}",
    ],
    ids=["loops", "a constant", "one filter"],
)
def test_time_is_bounded_in_any_thread(monkeypatch, source):
    monkeypatch.setattr(template, "MOST_SECONDS", 0.1)
    with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match=r"unsafe: it ran for more than 0\.1 s"):
        pool.submit(render, source + ECHO).result()
    monkeypatch.undo()
    assert render(ECHO, "next") == "next"


def test_the_renderings_for_one_prompt_share_its_time(monkeypatch):
    monkeypatch.setattr(template, "ask_a_worker", lambda _, request: ("rendered", str(request["seconds"]), 6))
    renderer = template.Renderer(ECHO)
    assert [renderer([]), renderer([])] == ["10.0", "4.0"]
    with pytest.raises(ValueError, match="ran for more than 10 s"):
        renderer([])


def test_threads_get_their_own_prompts():
    text, contents = Text(vocabulary("qwen2") | {"tokenizer.chat_template": ECHO}), list(map(str, range(100)))
    with ThreadPoolExecutor(8) as pool:
        prompts = pool.map(lambda content: text.chat_prompt([{"role": "user", "content": content}]), contents)
    assert list(map(text.decode, prompts)) == contents


def idle_process():
    render(ECHO)
    return workers._idle_workers(template._SCRIPT, os.getpid()).queue[-1].process


def test_a_worker_is_kept_until_it_dies():
    process = idle_process()
    assert idle_process() is process
    process.kill()
    process.wait()
    assert render(ECHO, "next") == "next"


def test_the_answer_to_an_interrupted_call_is_not_given_to_the_next(monkeypatch):
    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(idle_process().stdout, "readline", interrupt)
    with pytest.raises(KeyboardInterrupt):
        template.Renderer(ECHO)([{"content": "first"}])
    assert template.Renderer(ECHO)([{"content": "next"}]) == "next"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_has_its_own_workers_and_all_end_quietly():
    script = f"""
import os, sys
from qdequant.models.text.template import Renderer
Renderer({ECHO!r}).check()
name = "parent" if os.fork() else "child"
assert all(Renderer({ECHO!r})([{{"content": name}}]) == name for _ in range(100))
if name == "parent":
    print(os.wait()[1], Renderer({ECHO!r})([{{"content": "after"}}]))
"""
    done = subprocess.run([sys.executable, "-W", "error::ResourceWarning", "-c", script], cwd=ROOT, capture_output=True)
    assert (done.stdout, done.stderr) == (b"0 after\n", b"")
