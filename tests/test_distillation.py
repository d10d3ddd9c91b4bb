"""Learning from a teacher: the loss against plain PyTorch over transformers, and each task through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch.nn import functional

import briskbert
from briskbert.backends.training import Step, compile_session
from briskbert.checkpoint.names import to_transformers
from briskbert.config.resolve import make_options
from briskbert.serve.load import starting_checkpoint
from briskbert.spec.heads import CLASSIFIER, MASKED_LM
from briskbert.training.run import run_spec_of
from briskbert.training.setup import set_up
from tests.helpers import (
    FINE_TUNING_TASKS,
    SAMPLES,
    in_new_process,
    in_transformers,
    padded_inputs,
    run_for_fixture,
    without_padding_rows,
    write,
)
from tests.test_families import publish

TASKS, OF_PAIRS = FINE_TUNING_TASKS, ("squad", "regression", "reranking")
TEXTS = ["The water was cold.", "Ada wrote a long and very dull letter from the river to the sea.", "Good."]
WEIGHT, TEMPERATURE = 0.7, 3.0


@pytest.fixture(scope="session")
def teachers(pretrained, tmp_path_factory):
    """Model folders by task, with outputs that are far from even."""
    folder = tmp_path_factory.mktemp("teachers")
    for task in TASKS:
        short = "--training-steps 1 --sequence-length 48 --no-validation"
        run_for_fixture(f"--task {task} --init-from {pretrained} {short}", folder / task)
        path = folder / task / "model/model.safetensors"
        tensors = safetensors.torch.load_file(path)
        for name, tensor in tensors.items():
            tensor *= 1 if tensor.dim() == 1 else 40 if name.startswith(("classifier", "qa_outputs")) else 6
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return {task: folder / task / "model" for task in TASKS}


def unlabelled_for(task):
    if task == "squad":
        return write("more.jsonl", "".join(json.dumps({"question": "Who?", "context": t * 3}) + "\n" for t in TEXTS))
    return write("more.txt", "".join(f"{text}\t{text}\n" if task in OF_PAIRS else f"{text}\n" for text in TEXTS))


def divergence(student, teacher):
    ours, theirs = (functional.log_softmax(logits / TEMPERATURE, -1) for logits in (student, teacher))
    return TEMPERATURE**2 * functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)


def plain_terms(task, ours, theirs, example, tokenizer):
    """One example's losses against the teacher, and against its labels."""
    labels = {name: torch.from_numpy(np.array(value)) for name, value in example.labels.items()}
    if task == "squad":
        pairs = [(ours[f"{name}_logits"][0], theirs[f"{name}_logits"][0], labels[name][0]) for name in ("start", "end")]
        hard = [functional.cross_entropy(s, label) for s, _, label in pairs if label >= 0]
        return [divergence(s, t) for s, t, _ in pairs], hard
    student, teacher = ours.logits[0], theirs.logits[0]
    if task == "tagging":
        tokens, tags = tokenizer.convert_ids_to_tokens(example.ids), labels["tags"]
        starts = torch.tensor([not token.startswith("##") and token not in ("[CLS]", "[SEP]") for token in tokens])
        hard = functional.cross_entropy(student[tags >= 0], tags[tags >= 0], reduction="none")
        return list(divergence(student, teacher)[starts]), list(hard)
    label = labels["label"]
    if task == "regression":
        return list((student - teacher) ** 2), [] if label.isnan() else list((student - label) ** 2)
    if task == "classification":
        return [divergence(student, teacher)], [functional.cross_entropy(student, label[0])] if label >= 0 else []
    soft_targets, entropy = (teacher / TEMPERATURE).sigmoid(), functional.binary_cross_entropy_with_logits
    soft = entropy(student / TEMPERATURE, soft_targets, reduction="none")
    soft = TEMPERATURE**2 * (soft - entropy(teacher / TEMPERATURE, soft_targets, reduction="none"))
    return list(soft), list(entropy(student, label.float(), reduction="none")) if label[0] >= 0 else []


def one_update(**values):
    """Its job, examples, loss and gradients."""
    plain_sgd = {"optimizer": "SGD", "momentum": 0, "weight_decay": 0, "max_grad_norm": 0}
    options = make_options(dtype="FLOAT", no_dropout=True, no_validation=True, **plain_sgd | values)
    job = set_up(options, starting_checkpoint(options))
    examples = [job.training.example(index, 0) for index in (0, 1, 2, *range(len(job.training))[-3:])]
    session = compile_session(run_spec_of(job))
    (result,) = session.run(Step([examples], 0.0))
    velocities = {name.removeprefix("velocity/"): t for name, t in session.optimizer_state().tensors.items()}
    return job, examples, job.loss_spec.loss(result.stats), to_transformers(job.spec.family, velocities)


def sample_of(task):
    folders = {
        "classification": "sentiment/train.tsv",
        "regression": "similarity/train.tsv",
        "squad": "squad/train.json",
    }
    folders |= {"multi_label": "topics/train.tsv", "tagging": "entities/train.conll", "embedding": "triplets/train.tsv"}
    return SAMPLES / (folders | {"reranking": folders["embedding"]})[task]


@pytest.mark.parametrize("task", [task for task in TASKS if task != "embedding"])
def test_the_loss_and_every_gradient_in_any_cut(teachers, task):
    files = {"input_files": str(sample_of(task)), "unlabelled_files": str(unlabelled_for(task))}
    mixture = {"teacher": str(teachers[task]), "teacher_weight": WEIGHT, "teacher_temperature": TEMPERATURE}
    updates = [one_update(num_layers=1, micro_batch_tokens=tokens, **files, **mixture) for tokens in (1, 70, 4000)]
    teacher, student = in_transformers(teachers[task]), without_padding_rows(in_transformers(teachers[task]))
    del student.bert.encoder.layer[1:]
    tokenizer, soft, hard = transformers.AutoTokenizer.from_pretrained(teachers[task]), [], []
    for example in updates[0][1]:
        inputs = padded_inputs([example])
        with torch.no_grad():
            answer = teacher(**inputs)
        terms = plain_terms(task, student(**inputs), answer, example, tokenizer)
        soft, hard = soft + terms[0], hard + terms[1]
    job = updates[0][0]
    labelled_share = len(job.distillation.labelled) / len(job.training)
    loss = WEIGHT * torch.stack(soft).mean() + (1 - WEIGHT) * labelled_share * torch.stack(hard).mean()
    loss.backward()
    assert len(hard) < len(soft) and torch.stack(soft).mean() > 1e-3
    expected = {name: parameter.grad for name, parameter in student.named_parameters()}
    for _, _, our_loss, gradients in updates:
        assert our_loss == pytest.approx(loss.item(), rel=1e-4)
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=2e-5)


def test_the_loss_and_every_gradient_of_embeddings(teachers):
    folder, more = teachers["embedding"], str(unlabelled_for("embedding"))
    teacher, student = SentenceTransformer(str(folder), device="cpu"), transformers.BertModel.from_pretrained(folder)
    del without_padding_rows(student).encoder.layer[1:]
    values = {
        "teacher": str(folder),
        "num_layers": 1,
        "input_files": str(sample_of("embedding")),
        "unlabelled_files": more,
    }
    texts = [*sample_of("embedding").read_text().splitlines()[1].split("\t"), *TEXTS]
    vectors = [student(**teacher.tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
    loss = (torch.stack(vectors) - torch.from_numpy(teacher.encode(texts))).square().sum(1).mean()
    loss.backward()
    for tokens in 1, 4000:
        _, _, our_loss, gradients = one_update(micro_batch_tokens=tokens, **values)
        assert our_loss == pytest.approx(loss.item(), rel=1e-4)
        expected = {name: student.get_parameter(name.removeprefix("bert.")).grad for name in gradients}
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_learns_from_raw_text_alone(cli, teachers, task):
    flags = f"--teacher {teachers[task]} --num-layers 1 --unlabelled-files {unlabelled_for(task)} --no-dropout"
    run = cli(f"{flags} --training-steps 12 --learning-rate 1e-3 --dtype int8 --validation-files {sample_of(task)}")
    assert run.losses[-1] < 0.8 * run.losses[0] and "sample data" not in run.log and "No effect" not in run.log
    rows = run.json("summary.json")["distillation"]
    assert [(row["model"], row["dtype"] == "INT8") for row in rows] == [
        (model, in_int8) for model in ("teacher", "student") for in_int8 in (False, True)
    ]
    assert rows[0]["size_mb"] > rows[2]["size_mb"] > rows[3]["size_mb"] and "median ms" in run.log
    assert all(row["score"] is not None and row["latency_ms"] > 0 for row in rows)
    text = ("Who?", TEXTS[1]) if task in OF_PAIRS else TEXTS[1]
    ours, theirs = (briskbert.load(model).predict([text])[0] for model in (run.folder, teachers[task]))
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("task", TASKS)
def test_without_any_labels_the_table_has_no_scores(cli, teachers, task):
    run = cli(f"--teacher {teachers[task]} --num-layers 1 --unlabelled-files {unlabelled_for(task)} --epochs 1")
    assert [row["score"] for row in run.json("summary.json")["distillation"]] == [None] * 4
    assert "not scored" in run.log and (run.folder / "model/model.safetensors").exists()


def test_the_table_scores_a_teacher_after_its_sigmoid(cli, teachers):
    teacher = shutil.copytree(teachers["regression"], Path("teacher"))
    config = json.loads((teacher / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("briskbert", "problem_type")}
    write(
        teacher / "config.json", json.dumps(config | {"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}})
    )
    data = write("zeros.tsv", "text\tlabel\n" + "".join(f"{text}\t0.0\n" for text in TEXTS))
    flags = f"--unlabelled-files {write('a.txt', 'More water.')} --validation-files {data} --best-score mse"
    run = cli(f"--teacher teacher --num-layers 1 {flags} --training-steps 1 --dtype float")
    values = np.array([answer["value"] for answer in briskbert.load(teacher, dtype="float").predict(TEXTS)])
    assert run.json("summary.json")["distillation"][0]["score"] == pytest.approx(np.mean(values**2), abs=1e-4)


def test_the_tables_scores_and_sizes_are_those_of_each_model_alone(cli, teachers):
    data = f"--input-files {sample_of('regression')}"
    run = cli(
        f"--teacher {teachers['regression']} --num-layers 1 {data} --validation-split 0.3 --epochs 1 --dtype float"
    )
    assert "did not hold these rows out" in run.log
    rows = iter(run.json("summary.json")["distillation"])
    for number, model in enumerate([teachers["regression"], run.folder]):
        for dtype in "float", "int8":
            row, alone = (
                next(rows),
                cli(f"--init-from {model} --inference {data} --validation-split 0.3 --dtype {dtype}"),
            )
            assert row["score"] == pytest.approx(alone.scores["mse"], rel=1e-4)
        sizes = []
        for dtype in "float", "int8":
            cli(f"convert --init-from {model} --dtype {dtype} --output {number}{dtype}.onnx")
            graph = onnx.load(f"{number}{dtype}.onnx").graph
            sizes.append(sum(len(tensor.raw_data) for tensor in graph.initializer) / 1e6)
        assert row["size_mb"] == pytest.approx(sizes[1], rel=0.05) and sizes[1] < 0.6 * sizes[0]
        rounded = [tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
        assert len(rounded) == 4 * (2, 1)[number] + 1  # each layer's matrices, and the word table


def test_a_teacher_of_another_family_reads_the_texts_in_its_own_way(pretrained):
    teacher = publish("roberta", CLASSIFIER, with_tokenizer=True)
    more = write("more.csv", "id;sentence\n" + "".join(f"{n};{text}\n" for n, text in enumerate(TEXTS)))
    job, examples, _, _ = one_update(
        teacher="model", init_from=str(pretrained), unlabelled_files=str(more), sequence_length=6, long_texts="head"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    for text, example in zip(TEXTS, examples, strict=False):
        expected = teacher(**tokenizer(text, return_tensors="pt")).logits[0].detach()
        np.testing.assert_allclose(example.labels["teacher's label"], expected, atol=1e-4)
    assert job.spec.labels == ("0", "1", "2") and max(map(len, examples)) == 6


def test_each_window_learns_its_whole_row(teachers):
    values = {"long_texts": "windows", "sequence_length": 12, "unlabelled_files": str(unlabelled_for("classification"))}
    job = one_update(teacher=str(teachers["classification"]), **values)[0]
    targets = [tuple(job.training.example(at, 0).labels["teacher's label"]) for at in range(len(job.training))]
    assert len(targets) > len(set(targets)) == len(TEXTS)


def test_a_student_without_segments_leaves_the_teacher_its_own(cli, teachers):
    config = json.loads((teachers["squad"] / "config.json").read_text())
    shape = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": config["vocab_size"]}
    transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**shape)).save_pretrained("student")
    shutil.copy(teachers["squad"] / "vocab.txt", "student")
    values = {"teacher": str(teachers["squad"]), "unlabelled_files": str(unlabelled_for("squad"))}
    ours, theirs = (one_update(**values, **start)[1][0] for start in ({"init_from": "student"}, {}))
    assert theirs.segments.any() and not ours.segments.any()
    np.testing.assert_array_equal(ours.labels["teacher's start"], theirs.labels["teacher's start"])


def test_a_narrower_student_gets_the_teachers_width(cli, teachers):
    publish("electra", MASKED_LM, with_tokenizer=True)
    command = f"--teacher {teachers['embedding']} --init-from model --run-dir run --resume"
    cli(f"{command} --training-steps 1")
    run = cli(f"{command} --training-steps 2")
    ours = briskbert.load(run.folder, dtype="FLOAT").embed(TEXTS)
    assert ours.shape == (3, 32) and "not which texts belong together" in run.log
    np.testing.assert_allclose(SentenceTransformer("run/model", device="cpu").encode(TEXTS), ours, atol=1e-4)


def test_answers_are_cached_and_a_resumed_run_is_the_same(cli, teachers):
    shutil.copytree(teachers["classification"], "big")
    more = unlabelled_for("classification")
    data = f"--input-files {sample_of('classification')} --unlabelled-files {more}"
    command = f"--teacher big --num-layers 1 {data} --batch-size 8 --lr-schedule constant --lr-warmup 0"
    whole = cli(f"{command} --training-steps 6")
    first = cli(f"{command} --training-steps 3 --run-dir run --resume")
    assert "The teacher answers" in whole.log and "The teacher answers" not in first.log
    shutil.rmtree("cache")
    assert cli(f"{command} --training-steps 6 --run-dir run --resume").weights == whole.weights

    again = f"{command} --training-steps 7 --run-dir run --resume"
    write(more, more.read_text().replace("cold", "warm"))
    assert "training data" not in cli.refuses(again, "the unlabelled data (more.txt) is not what the run had")
    unlabelled_for("classification")
    cli.refuses(
        f"--task classification --input-files {sample_of('classification')} --run-dir run --resume", "the teacher"
    )
    tensors = safetensors.torch.load_file("big/model.safetensors")
    tensors["bert.embeddings.word_embeddings.weight"][77, 5] += 1
    safetensors.torch.save_file(tensors, "big/model.safetensors")
    assert "The teacher answers" in cli(f"{command} --training-steps 1").log
    cli.refuses(again, "the teacher (big) is not what the run had")


def test_what_cannot_be_taught_is_refused_by_name(cli, pretrained, teachers):
    classifier, table = teachers["classification"], write("a.csv", "text,label\n" + "Good soup,tasty\nCold,dull\n" * 3)
    cli.refuses(f"--teacher {classifier} --input-files {table}", str(classifier), "dull, tasty")
    cli.refuses(f"--teacher {teachers['multi_label']} --input-files {table} --label-column label", "dull, tasty")
    cli.refuses(f"--teacher {classifier} --task tagging", str(classifier), "for classification", "tagging")
    cli.refuses(f"--teacher {pretrained} --task classification", str(pretrained), "not fine-tuned")
    cli.refuses(f"--teacher {classifier} --backend popart", "--teacher")
    cli.refuses(f"--teacher {classifier} --teacher-weight 2", "--teacher-weight")
    cli.refuses(f"--task classification --unlabelled-files {table}", "needs a --teacher")
    cli.refuses(f"--teacher {classifier} --unlabelled-files {write('empty.txt', ' ')}", "empty.txt", "no text")
    cli.refuses(
        f"--teacher {teachers['squad']} --unlabelled-files {write('b.txt', 'Who?')}", "b.txt, line 1", "reads 2"
    )
    publish("roberta", MASKED_LM, with_tokenizer=True)
    for task in "tagging", "squad":
        cli.refuses(f"--teacher {teachers[task]} --init-from model", str(teachers[task]), "token by token")


def test_raw_texts_are_read_as_people_save_them(cli, teachers):
    table = write("a.csv", sample_of("classification").read_text().replace(",", "").replace("\t", ";"))
    known = table.read_text().splitlines()[1].split(";")[0]
    flags = f"--teacher {teachers['classification']} --input-files {table} --delimiter ';' --training-steps 1"
    plain = cli(f"{flags} --unlabelled-files {unlabelled_for('classification')}")
    saved = write("saved.txt", "\r\n\r\n".join([known, *TEXTS]).encode("utf-16"))
    run = cli(f"{flags} --unlabelled-files {saved}")
    assert run.weights == plain.weights and "3 texts without labels. 1 more are in the labelled" in run.log
    assert (
        "No effect here: --teacher-weight"
        in cli(f"--teacher {teachers['embedding']} --teacher-weight 0.5 --epochs 1").log
    )


def unlabelled_texts(**values):
    options = make_options(**values)
    taught = set_up(options, starting_checkpoint(options)).distillation
    return [text for (text,) in taught.unlabelled.source.texts]


def test_held_out_and_labelled_texts_stay_out_in_any_spelling(cli, pretrained):
    texts = [f"The soup of day {day} was {('good', 'cold')[day % 2]}. " for day in range(20)]
    table = write("a.csv", "text,label\n" + "".join(f"{text},{day % 2}\n" for day, text in enumerate(texts)))
    cli(
        f"--task classification --init-from {pretrained} --input-files {table} --validation-split 0.2 "
        "--training-steps 1 --run-dir big"
    )
    more = write("more.txt", "".join(text.upper().replace(" ", "  ") + "\n" for text in texts) + "Another.\n")
    assert unlabelled_texts(teacher="big", input_files=str(table), unlabelled_files=str(more)) == ["Another."]
    options = make_options(init_from="big", inference=True, input_files=str(table), validation_split=0.2)
    job = set_up(options, starting_checkpoint(options))
    held = [text for (text,) in job.task.texts_of(job.evaluation.whole)]
    kept = [text.upper().split() for text in texts if text not in held]
    assert len(held) == 4
    assert [text.split() for text in unlabelled_texts(teacher="big", unlabelled_files=str(more))] == [
        *kept,
        ["Another."],
    ]
    command = f"--teacher big --unlabelled-files {more} --lr-schedule constant --lr-warmup 0 --run-dir small --resume"
    assert all("17 texts without labels" in cli(f"{command} --training-steps {steps}").log for steps in (1, 2))


def test_a_partly_labelled_table_may_be_given_to_both_flags(cli, teachers):
    header, *lines = sample_of("multi_label").read_text().splitlines()
    table = write(
        "a.tsv",
        "\n".join([header, *(line for line in lines if line.strip().count("\t")), *(f"{text}\t" for text in TEXTS)]),
    )
    found = unlabelled_texts(teacher=str(teachers["multi_label"]), input_files=str(table), unlabelled_files=str(table))
    assert found == TEXTS
    table = write("b.csv", "sentence1,sentence2,score\nOne,Two,1\nOne,Three,2\nOne,Four,\n")
    found = unlabelled_texts(teacher=str(teachers["embedding"]), input_files=str(table), unlabelled_files=str(table))
    assert found == ["Four"]


def test_long_raw_texts_are_read_whole_or_said_to_be_cut(cli, teachers):
    flags = f"--unlabelled-files {write('long.txt', TEXTS[1] * 9)} --training-steps 1"
    assert "1 of 1 texts are cut" in cli(f"--teacher {teachers['embedding']} {flags}").log
    assert "1 of 1 texts are cut" in cli(f"--teacher {teachers['classification']} {flags} --long-texts head").log
    job = one_update(teacher=str(teachers["classification"]), unlabelled_files="long.txt")[0]
    assert sum(len(job.training.example(at, 0)) for at in range(len(job.training))) > 9 * len(TEXTS[1].split())


def test_a_student_learns_each_text_of_a_list_and_is_scored_as_its_teacher_compares(pretrained, teachers):
    shutil.copytree(teachers["embedding"], "big")
    settings = Path("big/config_sentence_transformers.json")
    write(settings, json.dumps(json.loads(settings.read_text()) | {"similarity_fn_name": "dot"}))
    rows = [
        {"query": TEXTS[0], "pos": TEXTS[1:], "neg": ["No."]},
        {"query": "Who?", "pos": []},
        {"query": "A", "pos": "B"},
    ]
    path = write("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    job = one_update(teacher="big", init_from=str(pretrained), input_files=str(path))[0]
    targets = [job.training.example(at, 0).labels["teacher's embedding"] for at in range(len(job.training))]
    np.testing.assert_allclose(targets, SentenceTransformer("big").encode([*TEXTS, "No.", "A", "B"]), atol=1e-4)
    assert job.task.embedding.similarity == "dot"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layout"),
    [("squad", "--batch-size 4 --replication-factor 2"), ("tagging", "--batch-size 8 --pipeline-stages 2")],
)
def test_several_processes_give_the_same_losses(cli, pretrained, teachers, task, layout):
    data = f"--input-files {sample_of(task)} --unlabelled-files {unlabelled_for(task)} --max-examples 6"
    flags = f"--teacher {teachers[task]} --init-from {pretrained} {data} --training-steps 4 --dtype float"
    log = in_new_process(f"{flags} {layout} --run-dir two").stderr
    losses = [json.loads(line)["loss"] for line in Path("two/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(cli(f"{flags} --batch-size 8").losses, rel=1e-4) and "median ms" in log


@pytest.mark.parametrize("task", TASKS)
def test_the_latency_report_has_the_time_from_text_to_answer(cli, teachers, task):
    run = cli(f"--init-from {teachers[task]} --low-latency-inference --max-examples 5")
    times = run.json("summary.json")["text_latency_ms"]
    assert "From text to answer" in run.log and 0 < times["min"] <= times["p50"] <= times["max"]
