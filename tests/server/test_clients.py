"""The clients that users have, each against a real server."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.overload import Overload
from tests.helpers import ROOT, SAMPLES, TASK_NAMES, free_port, run_for_fixture, wait_for, write
from tests.server.running import Running, is_closed, serving
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

KEY = "k3y"
TEXTS = ["the soup was good", "a cold day", "who wrote it"]


@pytest.fixture(scope="module")
def url(models):
    with serving(f"--init-from {' '.join(TASK_NAMES)} --api-key {KEY}", cwd=models) as running:
        yield running.url


def test_openai(url, loaded):
    import openai

    client, expected = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY), loaded["embedding"].embed(TEXTS)
    assert [
        each.embedding for each in client.embeddings.create(model="embedding", input=TEXTS).data
    ] == expected.tolist()
    (short,) = client.embeddings.create(model="embedding", input=TEXTS[0], dimensions=4, encoding_format="float").data
    assert short.embedding == expected[0, :4].tolist()
    assert [each.id for each in client.models.list()] == TASK_NAMES and client.models.retrieve("squad").id == "squad"
    with pytest.raises(openai.NotFoundError, match="tagging, embedding"):
        client.embeddings.create(model="text-embedding-3-small", input="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        client.embeddings.create(model="embedding", input=[[5, 6]])


def test_cohere(url, loaded):
    import cohere

    expected = [(each["index"], each["score"]) for each in loaded["embedding"].rank("soup", TEXTS)]
    first = cohere.Client(KEY, base_url=url).rerank(
        model="embedding", query="soup", documents=TEXTS, return_documents=True
    )
    second = cohere.ClientV2(KEY, base_url=url).rerank(model="embedding", query="soup", documents=TEXTS, top_n=2)
    assert [(each.index, each.relevance_score) for each in [*first.results, *second.results]] == expected + expected[:2]
    assert first.results[0].document.text == TEXTS[expected[0][0]]


def test_langchain(url, loaded):
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model="embedding", base_url=f"{url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    texts = [f"text {number}" for number in range(1100)]
    assert embeddings.embed_documents(texts) == loaded["embedding"].embed(texts).tolist()


def test_llama_index(url, loaded):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    expected = loaded["embedding"].embed(TEXTS)
    like_openai = OpenAILikeEmbedding("embedding", api_base=f"{url}/v1", api_key=KEY)
    assert like_openai.get_text_embedding_batch(TEXTS) == expected.tolist()
    found = TextEmbeddingsInference("embedding", base_url=url, auth_token=KEY).get_text_embedding_batch(TEXTS)
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6)
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
    reranker = TextEmbeddingInference(3, base_url=f"{url}/models/regression", auth_token=KEY)
    ranked = reranker.postprocess_nodes(nodes, query_str="soup")
    assert [node.text for node in ranked] == [TEXTS[each["index"]] for each in loaded["regression"].rank("soup", TEXTS)]


def test_hugging_faces_client_gets_each_task(url, loaded):
    from huggingface_hub import InferenceClient

    clients = {task: InferenceClient(f"{url}/models/{task}", provider="hf-inference", token=KEY) for task in TASK_NAMES}
    assert all(
        client.health_check() and client.get_endpoint_info()["model_id"] == task for task, client in clients.items()
    )
    text = (SAMPLES / "corpus/train.txt").read_text()[:600]
    labels = {each.label: each.score for each in clients["multi_label"].text_classification(text)}
    assert labels == loaded["multi_label"].predict([text])[0]["probabilities"]
    entities = [
        (each.entity_group, each.word, each.start, each.end, each.score)
        for each in clients["tagging"].token_classification(text)
    ]
    assert entities == [tuple(each.values()) for each in loaded["tagging"].predict([text])[0]["entities"]]
    assert not clients["tagging"].token_classification(text, ignore_labels=[each[0] for each in entities]) and entities
    span = clients["squad"].question_answering("Who?", text)
    assert (span.answer, span.score, span.start, span.end) == tuple(
        loaded["squad"].predict([("Who?", text)])[0].values()
    )
    spans = clients["squad"].question_answering("Who?", text, top_k=3, max_answer_len=1)
    assert len(spans) == 3 and all(" " not in each.answer == text[each.start : each.end] for each in spans)
    words = {each.token_str: each.score for each in clients["pretraining"].fill_mask("a [MASK] day")}
    assert [words] == loaded["pretraining"].predict(["a [MASK] day"])[0]["masks"]
    vectors = clients["embedding"].feature_extraction(TEXTS, normalize=False)
    np.testing.assert_array_equal(vectors, loaded["embedding"].embed(TEXTS))
    judged = {each.label: each.score for each in clients["embedding"].zero_shot_classification(text, TEXTS)}
    assert judged == loaded["embedding"].classify([text], TEXTS)[0]["labels"]
    assert clients["embedding"].sentence_similarity(text, [text, "a"])[0] == pytest.approx(1)


def test_published_models_give_their_pipelines_answers(hub):
    from huggingface_hub import InferenceClient
    from transformers import pipeline

    moods, masks = (
        hub("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        hub("distilbert/distilbert-base-uncased"),
    )
    with serving(f"--init-from {moods} {masks} --dtype float") as server:
        client = InferenceClient(token="none")
        for function in "softmax", "sigmoid", "none":
            ours = client.text_classification(
                "So so.", model=f"{server.url}/models/{moods}", function_to_apply=function
            )
            theirs = pipeline("text-classification", moods)("So so.", top_k=None, function_to_apply=function)
            assert [dict(each) for each in ours] == [pytest.approx(each, abs=1e-4) for each in theirs]
        for settings in {"top_k": 3}, {"targets": ["cat", "Paris"]}:
            ours = client.fill_mask("the capital is [MASK].", model=f"{server.url}/models/{masks}", **settings)
            theirs = pipeline("fill-mask", masks)("the capital is [MASK].", **settings)
            assert [{key: each[key] for key in theirs[0]} for each in ours] == [
                pytest.approx(each, abs=1e-4) for each in theirs
            ]
        # A classifier of moods has a class called POSITIVE, and is still no reranker.
        server.refuses("/v1/rerank", {"query": "a", "documents": ["b"]}, 422, "--positive-label")


def test_requests_made_from_the_description_find_no_fault(server):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    settings = f"--checks {checks} --seed 1 --max-examples 40 --phases coverage,fuzzing --generation-database none"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *settings.split()]
    answered = server.metric("te_request_success")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert server.metric("te_request_success") > answered + 50


def test_an_overload_gets_answers_and_429s_and_leaves_nothing_behind(models):
    bodies = [b'{"inputs": "soup"}', b'{"inputs": [%s]}' % b",".join([b'"%s"' % (b"the hot soup " * 15)] * 200)]
    with serving("--init-from embedding --max-queue 1000 --max-requests 64", cwd=models) as server:
        load = Overload(server.port, "/embed")
        asyncio.run(load.run(bodies, 300, 8, lambda: server.metric("process_resident_memory_bytes") / 2**20))
        assert load.statuses.keys() == {200, 429} and len(load.health_seconds) == 8
        assert max(load.megabytes) < load.megabytes[1] + 30 and server.metric("te_queue_size") == 0
    assert "Traceback" not in server.log and "ERROR" not in server.log


def test_the_manuals_first_commands_and_clients(models, fine_tuned):
    page = ROOT / "docs/serving.md"
    write("reviews.csv", "text,label\n" + "Good soup,yes\nCold bread,no\n" * 2)
    run_for_fixture(
        f"--init-from {fine_tuned['pretraining']} --task classification --input-files reviews.csv --training-steps 1",
        Path("reviews"),
    )
    shutil.copytree(models / "embedding", "sentence-transformers/all-MiniLM-L6-v2")
    with serving(blocks(page, "sh")[0].partition(" serve ")[2]) as server:
        for line in blocks(page, "console")[0].splitlines()[::2]:
            command = line.removeprefix("$ ").replace("8080", str(server.port))
            assert subprocess.check_output(f"{command} --fail --noproxy localhost", shell=True)
        names = {}
        exec(blocks(page, "python")[0].replace("8080", str(server.port)), names)
        assert len(names["vectors"]) == len(names["ranked"]) == len(names["classes"]) == 2
        assert names["embeddings"].embed_query(names["texts"][0]) == names["vectors"][0].embedding


def test_the_manuals_proxy_goes_on_while_a_server_stops(models):
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs nginx")
    flags, port = "--init-from embedding --allow-host models.example.com", free_port()
    with serving(flags, cwd=models) as first, serving(flags, cwd=models) as second:
        (block,) = blocks(ROOT / "docs/serving.md", "nginx")
        local = {"10.0.0.1:8080": first.port, "10.0.0.2:8080": second.port, "443 ssl": port}
        for address, its_port in local.items():
            block = block.replace(address, f"127.0.0.1:{its_port}")
        block = block.replace("ssl_certificate", "# ssl_certificate")
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        write(
            "nginx.conf",
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {block} }}",
        )
        with subprocess.Popen([nginx, "-p", Path.cwd(), "-c", "nginx.conf", "-e", "errors.log"]) as process:
            try:
                wait_for(lambda: not is_closed(port))
                proxy, expected = Running(process, None, port), first("/embed", inputs="soup")
                headers = {"host": "models.example.com", "origin": "https://models.example.com"}
                for number in range(40):
                    if number == 20:
                        assert first.metric("te_request_success") > 2 < second.metric("te_request_success")
                        first.process.terminate()
                    assert proxy.send("/embed", {"inputs": "soup"}, headers).json == expected
                assert first.process.wait(60) == 0
            finally:
                process.terminate()


def test_robertas_targets_and_questions_without_an_answer(hub):
    masks, reader = hub("distilbert/distilroberta-base"), hub("deepset/roberta-base-squad2")
    with serving(f"--init-from masks={masks} reader={reader} --dtype float") as server:
        text = "Paris is the <mask> of France."
        best = server("/models/masks", inputs=text)[0]
        assert [best] == server("/models/masks", inputs=text, parameters={"targets": ["capital"]})
        junk, sound = server(
            "/answer",
            model="reader",
            inputs=[["Who wrote it?", "The bus is late."], ["Who wrote it?", "Ada wrote it."]],
        )
        assert junk["answer"] and junk["probability"] < 1e-4 and sound["answer"] == "Ada" and sound["probability"] > 0.5
