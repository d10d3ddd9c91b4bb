"""Who may ask and how much, what is logged, and how the server starts and stops."""

import json
import random
import signal
import socket
import sys

import pytest

from briskbert.server.routes import ROUTES
from tests.helpers import ROOT, TASK_NAMES, wait_for
from tests.server.running import is_closed, reply_on, serving

KEY = "k3y-0f-the-test"
ASKED = {"inputs": "soup"}
MUCH = {"model": "tagging", "inputs": ["the soup was hot " * 50] * 1500}  # It takes some seconds.


def test_another_host_or_origin_is_refused(server):
    for host in "localhost:1", "127.0.0.1", "[::1]:8080", "LOCALHOST":
        assert server.send("/embed", ASKED, {"host": host, "origin": f"http://{host}"}).status == 200
    for host in "example.test", "localhost.example.test", "127.0.0.1.example.test:80":
        for path, body in ("/embed", ASKED), ("/", None), ("/v1/models", None):
            server.refuses(path, body, 403, "--allow-host", headers={"host": host})
    for origin in "https://example.test", "null", "http://127.0.0.1:1":
        reply = server.refuses("/embed", ASKED, 403, "--allow-origin", headers={"origin": origin})
        assert "access-control-allow-origin" not in reply.headers


def test_the_key_the_allowed_names_and_the_log(models):
    flags = "--init-from embedding classification --allow-host a.test --allow-origin https://b.test --log-level debug"
    with serving(flags, cwd=models, BRISKBERT_API_KEY=KEY) as server:
        for route in ROUTES:
            body = {} if route.body_type else None
            is_open = (route.method, route.path) in [("GET", "/"), ("GET", "/health")]
            for headers in {}, {"authorization": f"Bearer {KEY}x"}, {"authorization": "é"}:
                assert server.send(route.path, body, headers).status == (200 if is_open else 401), route.path
        for given in f"Bearer {KEY}", f"bearer {KEY}", KEY:
            assert server.send("/embed", ASKED, {"authorization": given, "host": "a.test:443"}).status == 200
        allowed = server.send("/embed", headers={"origin": "https://b.test"}, method="OPTIONS")
        assert allowed.status == 200 and allowed.headers["access-control-allow-origin"] == "https://b.test"
        records = [{"secret": "secret " * 99, "secret2": "secret"}] * 3
        for path, body in (
            ("/embed?secret", {"inputs": "secret " * 99, "secret": 1}),
            ("/secret", {}),
            ("/answer", {"model": "secret", "inputs": "secret"}),
            ("/answer", {"model": "embedding", "inputs": records}),
            ("/answer", {"model": "classification", "inputs": records}),
            ("/embed", b"secret"),
        ):
            assert server.send(path, body, {"authorization": KEY}).status < 500
    assert "secret" not in server.log and KEY not in server.log and "POST /embed 200" in server.log
    assert server.log.count("was cut") == 1


def test_a_request_names_no_file(server, models):
    for name in str(models / "embedding/model"), "../embedding/model", "google-bert/bert-base-uncased":
        server.refuses("/answer", {"model": name, "inputs": "a"}, 404)
    assert server.send("/models/../../etc/passwd").status == 404
    name = str(models / "embedding/config.json")  # which is embedded as the text that it is
    assert server("/embed", inputs=name) == server("/embed", inputs=f"{name} ")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--init-from m --host 0.0.0.0", ["--api-key", "--no-api-key"]),
        ("--init-from m --api-key ''", ["is empty"]),
        ("--init-from m --api-key a --no-api-key", ["contradicts"]),
        ("--init-from m --allow-origin example.test", ["a scheme"]),
        ("--init-from m --max-texts 0", ["at least 1"]),
        ("--init-from m --port 70000", ["65535"]),
        ("--init-from a/m a/m", ["NAME=MODEL"]),
        ("", ["No model"]),
    ],
)
def test_unsound_settings_are_refused_before_any_model_is_opened(cli, flags, words):
    cli.refuses(f"serve --port 0 {flags}", *words)


def test_a_port_that_is_taken(cli, server):
    cli.refuses(f"serve --init-from m --port {server.port}", "Cannot listen", "--port")


def test_the_usual_limits(server):
    assert len(server("/v1/embeddings", input=["a"] * 2048)["data"]) == 2048  # as many as OpenAI allows
    server.refuses("/embed", {"inputs": ["a"] * 4097}, 422, "4,096", "--max-texts")
    server.refuses("/embed", {"inputs": ["a", "a" * (2**18 + 1)]}, 422, "Text 1", "--max-text-characters")
    server.refuses("/models/reranking/rerank", {"query": "a" * 2**18, "texts": ["a"] * 100}, 422, "The pairs come to")
    server.refuses("/answer", {"model": "pretraining", "inputs": ["[MASK] " * 40] * 200}, 422, "8,000 masks")
    server.refuses("/answer", {"model": "pretraining", "inputs": "[MASK]", "top": 101}, 422, "100 candidates")
    server.refuses("/tokenize", {"model": "squad", "inputs": ["a" * 2**17] * 3}, 422, "in all")
    server.refuses("/embed", iter([b" " * 2**20] * 17), 413, "--max-body-bytes")
    assert reply_on(server.begin("/embed", {"inputs": "a" * 2**24}, sent=0)).status == 413  # before the body is sent
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nlong: " + b"a" * 2**16)
        assert reply_on(connection).status == 400


def test_bad_input_is_never_a_fault_of_the_server(server):
    chooser = random.Random(0)
    texts = ["", " ", "\0", "[MASK]", "[SEP] [CLS]", "\u0301", "a " * 300, "\ud800", "soup"]
    numbers = [0, -1, 1, 3, 40, 10**30, 0.5, True, None]

    def value(depth=0):
        kind = chooser.randrange(5 if depth < 2 else 3)
        if kind == 3:
            return [value(depth + 1) for _ in range(chooser.randrange(4))]
        names = ["text", "text_pair", "question", "context", "id", "tokens", "data", "paragraphs", ""]
        return (
            {name: value(depth + 1) for name in chooser.sample(names, 2)}
            if kind == 4
            else chooser.choice(texts if kind else numbers)
        )

    statuses = set()
    for route in (route for route in ROUTES if route.body_type):
        fields = route.body_type.__struct_fields__
        wanted = [name for name in fields if name in ("input", "inputs", "query", "texts", "documents")]
        for _ in range(150):
            body = {name: value() for name in [*wanted, *chooser.sample(fields, chooser.randrange(2))]}
            reply = server.send(route.path, body | {"model": chooser.choice(TASK_NAMES)})
            assert reply.status < 500 and reply.json is not None, (route.path, body)
            statuses.add(reply.status)
        for body in b"", b"[", b"\xff", b"null", b'{"other": ' + b"[" * 10**5, b'{"inputs": "\xff", "input": "\xff"}':
            assert server.send(route.path, body).status in (400, 422)
    assert statuses == {200, 400, 422}


def test_a_full_queue_refuses_at_once_and_a_client_that_has_gone_frees_it(models):
    with serving("--init-from tagging embedding --max-queue 2000 --max-requests 2", cwd=models) as server:
        first = server.begin("/answer", MUCH)
        wait_for(lambda: server.metric("te_queue_size") == 1500)
        assert int(server.refuses("/answer", MUCH, 429, "--max-queue").headers["retry-after"]) >= 1
        assert server("/embed", **ASKED) and server.metric("te_queue_size") == 1500  # A small request goes past it.
        second = server.begin("/answer", MUCH | {"inputs": MUCH["inputs"][:500]})
        wait_for(lambda: server.metric("te_queue_size") == 2000)
        server.refuses("/embed", ASKED, 429, "--max-requests")
        assert server("/health") == {"status": "ok"}
        first.close()
        second.close()
        wait_for(lambda: server.metric("te_queue_size") == 0)
        assert server("/embed", **ASKED) and server.metric("te_request_success") == 2
        assert server.metric("te_batch_next_size_sum") < 2000 and server.metric("te_request_failure") == 4


def test_sigterm_finishes_the_open_requests(models):
    with serving("--init-from tagging", cwd=models) as server:
        body = MUCH | {"inputs": MUCH["inputs"][:100]}
        half_sent, working = server.begin("/answer", body, sent=10), server.begin("/answer", body)
        wait_for(lambda: server.metric("te_request_count") == 2)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: is_closed(server.port), pause=0.02)
        half_sent.sendall(json.dumps(body).encode()[10:])
        assert [len(reply_on(each).json) for each in (working, half_sent)] == [100, 100]
        assert server.process.wait(60) == 0
    assert server.log.endswith("Stopped.\n")


@pytest.mark.slow
def test_a_client_that_stalls_is_cut_off_and_one_that_waits_for_us_is_not(models):
    script = "import briskbert.server.listener as l, briskbert.cli as c; l.PATIENCE_SECONDS = 2; exit(c.main())"
    command = [sys.executable, "-c", script]
    with serving("--init-from embedding tagging", models, command, PYTHONPATH=str(ROOT)) as server:
        waiting = server.begin("/answer", MUCH)
        wait_for(lambda: server.metric("te_queue_size") == 1500)
        silent = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        half_sent = server.begin("/embed", ASKED, sent=3)
        deaf = server.begin("/tokenize", {"model": "tagging", "inputs": "." * 2**18})  # whose answer has 18 MB
        assert silent.recv(1) == half_sent.recv(1) == b"" and len(reply_on(waiting).json) == 1500
        wait_for(lambda: server.metric("te_queue_size") == 0)
        for connection in silent, half_sent, deaf:
            connection.close()
