"""Who may call the server."""

import socket

import anthropic
import openai
import pytest
from starlette.datastructures import Headers

from qdequant import cli
from qdequant.server import lifecycle
from qdequant.server.errors import ApiError
from qdequant.server.guards import Access
from tests.server.running import Server, user
from tests.server.scripted import FAIL_STEP

KEY = "a-long-secret"
POSTS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/tokenize", "/detokenize"]
GETS = ["/v1/models", "/v1/models/tiny", "/metrics", "/tokenizer_info", "/", "/health/", "/health/../metrics"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"host": host}, 200) for host in ("localhost", "LocalHost:80", "[::1]:8080", "127.0.0.2", "gpu-box:443")),
        *(({"host": host}, 403) for host in ("evil.example", "localhost.evil.example", "127.0.0.1.example:80", "")),
        *(({"host": host}, 403) for host in ("192.0.2.1", "0.0.0.0:8080", "localhost:80@evil.example")),
        *(({"origin": origin}, 403) for origin in ("http://evil.example", "null", "http://localhost:3000", "")),
        ({"origin": "http://ui.example:81"}, 403),
        ({"origin": "http://ui.example"}, 200),
    ],
    ids=str,
)
def test_without_a_key_host_and_origin_keep_web_pages_out(server, headers, status):
    response = server.call("/tokenize", {"content": "Hi"}, headers | {"content-type": "text/plain"})
    assert response.status == status
    assert response.getheader("access-control-allow-origin") == (headers.get("origin") if status == 200 else None)
    assert server.call("/health", headers=headers).status == 200


@pytest.mark.parametrize(("origin", "is_allowed"), [("http://ui.example", True), ("http://evil.example", False)])
def test_only_an_allowed_page_gets_a_browsers_leave(server, origin, is_allowed):
    asks = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    response = server.call("/v1/chat/completions", headers=asks, method="OPTIONS")
    assert (response.status == 200) == (response.getheader("access-control-allow-origin") == origin) == is_allowed


def test_beyond_the_loopback_any_address_is_a_good_host_but_no_other_name():
    access = Access(None, (), (), is_on_loopback=False)
    access.check(Headers({"host": "192.0.2.1:8080"}))
    with pytest.raises(ApiError, match="--allow-host, found 'evil"):
        access.check(Headers({"host": "evil.example"}))
    Access(None, ["*"], ["*"], is_on_loopback=True).check(Headers({"host": "evil.example", "origin": "null"}))


def test_a_key_guards_all_but_health_and_nothing_private_is_logged(model_path):
    with Server(model_path, "--alias", "mine", QDEQUANT_API_KEY=KEY) as server:
        wrong = [{}, {"authorization": f"Bearer {KEY}x"}, {"authorization": KEY}, {"x-api-key": KEY[:-1] + "é"}]
        for headers in wrong:
            assert {server.call(f"{path}?key={KEY}", {}, headers).status for path in POSTS} == {401}
            assert {server.call(path, headers=headers).status for path in GETS} == {401}
        assert server.call("/health").status == 200
        with pytest.raises(openai.AuthenticationError, match="found another"):
            server.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError, match="found another") as refusal:
            server.anthropic.models.list()
        anthropic.types.ErrorResponse.model_validate(refusal.value.body)
        for client in server.openai, server.anthropic:
            assert [model.id for model in client.with_options(api_key=KEY).models.list()] == ["mine"]

        balanced = {"authorization": f"bearer {KEY}", "x-api-key": "stale", "host": "llm.example"}
        for text, status in ("private words", 200), (f"private words {FAIL_STEP}", 500), ("private words", 200):
            assert server.call("/v1/chat/completions", {"messages": user(text)}, balanced).status == status
        assert "RuntimeError" in server.log
        assert not any(secret in server.log + server.greeting for secret in (KEY, "private"))


@pytest.fixture
def nothing_binds(monkeypatch):
    def refuse(family, address):
        raise OSError(f"would bind to {address[0]}")

    monkeypatch.setattr(lifecycle, "bind", refuse)
    monkeypatch.delenv("QDEQUANT_API_KEY", raising=False)


@pytest.mark.usefixtures("nothing_binds")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "would bind to 127.0.0.1"),
        (["--host", "localhost"], "would bind to 127.0.0.1"),
        (["--host", "0.0.0.0"], "--api-key or QDEQUANT_API_KEY, or pass --no-api-key"),
        (["--host", "0"], "--no-api-key"),
        (["--host", "::"], "--no-api-key"),
        (["--host", "0.0.0.0", "--api-key", ""], "found an empty one"),
        (["--host", "0.0.0.0", "--api-key", KEY], "would bind to 0.0.0.0"),
        (["--host", "0.0.0.0", "--no-api-key"], "would bind to 0.0.0.0"),
    ],
)
def test_any_other_address_than_the_loopback_needs_a_key_or_the_word_that_there_is_none(flags, message, capsys):
    assert cli.main(["serve", "absent.gguf", *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_told_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "absent.gguf", "--port", str(port := taken.getsockname()[1])]) == 1
    assert f"cannot listen on port {port}" in capsys.readouterr().err


def test_an_offer_to_upgrade_is_passed_over_without_a_word(server):
    """Java's client makes one with each request."""
    assert server.call("/v1/models", headers={"connection": "upgrade", "upgrade": "h2c"}).status == 200
    assert server.log == ""
