"""Each command that the manual shows is run, on tiny files under the names that it uses and for a step or two."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import briskbert
from briskbert.backends.engine.session import EngineSession
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.data.examples import collate
from briskbert.families import FAMILIES
from briskbert.tasks import TASKS
from briskbert.tasks.reference import LAYOUTS, layouts_page
from tests.helpers import (
    ROOT,
    SAMPLES,
    SHAPE,
    as_stored,
    assert_same_logits,
    free_port,
    padded_inputs,
    random_examples,
    session_for,
    wait_for,
    write,
)
from tests.searches import made_up_search, write_folder
from tests.server.running import Running, is_closed, serving

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = "--training-steps 1 --max-examples 4 --sequence-length 48 --log-level warning"
FILES = {
    "corpus/train.txt": ("corpus/a.txt", "wiki.train.txt"),
    "corpus/validation.txt": ("held-out.txt", "wiki.valid.txt"),
    "pairs/train.tsv": ("MRPC/train.tsv",),
    "pairs/dev.tsv": ("MRPC/dev.tsv",),
    "squad/train.json": ("train-v1.1.json", "train.json"),
    "squad/dev.json": ("dev-v1.1.json", "dev.json"),
    "entities/train.conll": ("train.conll",),
    "entities/dev.conll": ("dev.conll",),
    "topics/train.tsv": ("topics.tsv",),
    "triplets/train.tsv": ("triplets.tsv",),
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The arguments after bert.py. Launchers and the server have tests of their own."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [
        re.split(r" +[>#] ", line.partition("bert.py ")[2])[0] for line in lines if re.search("bert.py (?!serve)", line)
    ]


@pytest.fixture
def users_files(fine_tuned, models):
    for sample, names in FILES.items():
        for name in names:
            write(name, (SAMPLES / sample).read_bytes())
    for name in "reviews.csv", "new-reviews.csv", "train.csv", "test.csv", "tickets.csv":
        write(name, "Reviews;\ntext;label\n" + "Good soup;yes\nCold bread;no\n" * 5)
    write("sentences.txt", "Good soup\nCold bread\n")
    write_folder("scifact", *made_up_search())
    write("documents/soup.txt", "The soup was good. " * 30 + "The bread was cold.")
    write("documents/more/train.txt", "The train is late.")
    shutil.copytree(models / "reranking/model", "cross-encoder/ms-marco-MiniLM-L6-v2")
    for name in "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2":
        shutil.copytree(models / "embedding/model", name)
    write("report.txt", "Ada wrote it in 1843.")
    for name in (
        "google-bert/bert-base-uncased",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-cased",
        "uncased_L-12_H-768_A-12",
        "answerdotai/ModernBERT-base",
        "microsoft/deberta-v3-base",
        "OTHER-RUN",
        "ckpts/pretrain",
    ):
        shutil.copytree(fine_tuned["pretraining"], name)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page(cli, fine_tuned, users_files, page):
    for command in commands(page):
        asks = "--question" in command or "dev.json" in command
        command = re.sub(r"(?<= )RUN\b", str(fine_tuned["squad" if asks else "classification"]), command)
        command = command.replace("--folds 5", "--folds 2")  # The stand-in has two different texts.
        command += f" {SHORT}" * command.startswith("sweep")
        if command.startswith("-"):
            shutil.rmtree("run", ignore_errors=True)
            layers = " --num-layers 12" * ("ipu_" in command) + " --num-layers 24" * (
                "ipu_" in command and "large" in command
            )
            command += f" {SHORT}" + f" {SHAPE}{layers}" * ("--init-from" not in command and "--teacher" not in command)
            command += " --backend pytorch" * ("--popart-python" in command)  # which needs the SDK
        command += " --task embedding" * ("--candidate-labels" in command)  # The stand-in is a plain encoder.
        outcome = cli(command)
        if shlex.split(command)[0].startswith("-"):
            assert outcome.json("summary.json")["steps"] or "--compile-only" in command, command
        elif written := re.findall(r"--(?:output[\w-]*|plot) ([^-\s]\S*)", command):
            for path in map(Path, ",".join(written).split(",")):
                assert any(path.iterdir()) if path.is_dir() else path.stat().st_size, command
        elif command.startswith("prepare"):
            assert any(Path("cache/briskbert").glob("*/manifest.json")), command
        else:
            assert outcome.out, command


def test_the_python_and_yaml_examples(cli, fine_tuned, users_files):
    code, _ = blocks(ROOT / "docs/predicting.md", "python")
    for name, task in ("RUN", "classification"), ("SQUAD-RUN", "squad"):
        shutil.copytree(fine_tuned[task], name)
    names = {}
    exec(code.replace("[101, 7592, 102]", "[2, 59, 3]"), names)
    assert names["model"].predict("Good")[0]["label"]
    write("my.yaml", *blocks(ROOT / "docs/pretraining.md", "yaml"))
    assert cli(f"--config my.yaml:short {SHAPE} {SHORT}").json("config.json")["optimizer"] == "LAMB"


@pytest.mark.slow
def test_the_example_on_a_cluster_of_two_workers(fine_tuned, users_files):
    shutil.copytree(fine_tuned["classification"], "RUN")
    texts = write("sentences.txt", "".join(f"The soup of day {day}\n" for day in range(2500))).read_text().splitlines()
    code = blocks(ROOT / "docs/predicting.md", "python")[1]
    script = write("spread.py", f"{code}    print(__import__('json').dumps(answers))\n")
    printed = subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=200)
    assert json.loads(printed) == briskbert.load("RUN").predict(texts)


def test_the_python_examples_that_train(users_files):
    names = {}
    briskbert.train(task="embedding", init_from="OTHER-RUN", training_steps=1, run_dir="vectors")
    for page in "fine-tuning.md", "embeddings.md":
        for code in blocks(ROOT / "docs" / page, "python"):
            exec(code.replace('"reviews.csv"', '"reviews.csv", sep=";", skiprows=1'), names)
    assert len(names["accuracies"]) == 3 and names["probabilities"].shape == (1, 2)
    assert names["summary"]["scores"]["examples"] and names["vectors"].shape == (2, 32) and len(names["ranked"]) == 2


@pytest.mark.slow
def test_from_a_folder_of_documents_to_a_served_search(cli, users_files):
    page, port = ROOT / "docs/search.md", free_port()
    cli(commands(page)[0])
    flags = re.search(r"bert.py serve (.*)", page.read_text().replace("\\\n", " "))[1]
    with serving(flags) as models:
        code = (
            blocks(page, "python")[0].replace("127.0.0.1:8080", f"127.0.0.1:{models.port}").replace("8000", str(port))
        )
        with subprocess.Popen([sys.executable, write("search.py", code)]) as process:
            try:
                wait_for(lambda: not is_closed(port) or process.poll() is not None, pause=0.05)
                found = Running(process, Path(), port)("/?q=Is+the+train+late%3F")
            finally:
                process.kill()
    assert {each["id"] for each in found} == {"documents/soup.txt", "documents/more/train.txt"}
    assert all(Path(each["id"]).read_text()[each["start"] : each["end"]] == each["text"] for each in found)
    reranker = briskbert.load("cross-encoder/ms-marco-MiniLM-L6-v2")
    expected = reranker.rank("Is the train late?", [each["text"] for each in found])
    assert [each["score"] for each in found] == pytest.approx([each["score"] for each in expected], abs=1e-5)


def test_the_page_of_layouts_is_current_and_has_every_task():
    assert (ROOT / "docs/layouts.md").read_text() == layouts_page(), "run `make docs`"
    assert set(TASKS.values()) - {TASKS[name] for name in LAYOUTS} == {TASKS["PRETRAINING"]}


def test_the_worked_family_and_head(monkeypatch):
    names = {}
    for code in blocks(ROOT / "docs/extending.md", "python"):
        exec(code, names)
    monkeypatch.setitem(FAMILIES, "data2vec-text", names["DATA2VEC"])
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Data2VecTextConfig(vocab_size=50, initializer_range=0.3, **sizes)
    theirs = transformers.Data2VecTextForSequenceClassification(config).eval()
    theirs.save_pretrained("model")
    checkpoint = open_checkpoint("model")
    model = as_stored(checkpoint, head=names["NUMBERS"])
    examples = random_examples(model.spec, [9])
    expected = {"numbers": theirs(**padded_inputs(examples)).logits.detach().numpy()}
    engine = EngineSession("portable", model.spec, model.weights, "FLOAT", 1)
    for session in engine, session_for(model.spec, model.weights, inference=True):
        assert_same_logits(session.infer(collate(examples)), expected)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = (page.parent / target if target else page).read_text().lower().replace("'", "")
        assert not heading or f"# {heading.replace('-', ' ')}\n" in linked, (target, heading)
    targets = re.findall(r"^([\w-]+):", Path(ROOT, "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make (\w[\w-]*)", text, re.MULTILINE)) <= set(targets)
