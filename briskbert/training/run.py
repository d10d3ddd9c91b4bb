"""One run, from its options to its summary: in the processes of a launcher, in some that it starts, or in one."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from briskbert.backends import choose_backend
from briskbert.backends.announce import announce
from briskbert.backends.pytorch.gpus import has_usable_gpu
from briskbert.backends.pytorch.hardware import choose_device
from briskbert.backends.session import Session
from briskbert.backends.training import RunSpec, TrainingSession, compile_session
from briskbert.base.cores import unbind_thread, usable_cores
from briskbert.base.errors import InputError
from briskbert.base.files import user_path
from briskbert.base.log import setup_logging
from briskbert.base.machine import peak_memory_gb
from briskbert.base.native import chosen_instruction_set, has_engine
from briskbert.base.ownership import mark, write_owned_json
from briskbert.base.process import keep_freed_pages
from briskbert.base.version import __version__
from briskbert.checkpoint.store import Store
from briskbert.config.checks import note_idle_options
from briskbert.config.declare import Scope
from briskbert.config.options import Layer, Options
from briskbert.data.corpus import file_kind
from briskbert.data.examples import digest_of
from briskbert.data.held_out import fingerprint
from briskbert.data.readers.formats import Format, file_format, reading_scopes
from briskbert.parallel.launchers import Place, place_in_job
from briskbert.parallel.local import end_with_parent, local_processes
from briskbert.parallel.world import World, joined_world
from briskbert.report.console import describe_scores
from briskbert.report.summary import parameter_table
from briskbert.report.wandb import import_wandb
from briskbert.serve.load import CheckedIds, runtime_of, starting_checkpoint
from briskbert.serve.options import family_of, task_head
from briskbert.spec.model import ModelSpec
from briskbert.tasks.pairs_task import PairsTask
from briskbert.tasks.ranking_scores import log_ranking_table
from briskbert.training.change import log_change
from briskbert.training.config import choices_of_run, with_models
from briskbert.training.held_out import split_of_run, write_held_out
from briskbert.training.inference import compare_with_teacher, run_inference
from briskbert.training.mined import negatives_of_run, write_negatives
from briskbert.training.recipe import has_pooling_layer
from briskbert.training.resume import check_same_run
from briskbert.training.run_dir import chosen_folder, claim_results_folder, locked_folder
from briskbert.training.saver import open_step, write_config
from briskbert.training.settings import run_spec_from, trained_tensors, training_plan
from briskbert.training.setup import Job, set_up, starting_weights
from briskbert.training.trainer import Training

log = logging.getLogger(__name__)
_FEW_REPLICAS = 4  # so many are started on any CPU, for trying a job out
Work = Callable[[Options, World], dict[str, Any]]


def run(options: Options, owns_heap: bool = True, rates: Sequence[float] = ()) -> dict[str, Any]:
    """Train or infer as the options say. Returns the content of summary.json, with the `run_dir`.

    Of several learning `rates`, it trains at the one that does best in trials.
    """
    return in_processes(options, partial(_run_in, owns_heap, rates))


def _run_in(owns_heap: bool, rates: Sequence[float], options: Options, world: World) -> dict[str, Any]:
    summary, session = run_keeping_session(options, world, owns_heap, rates)
    session.close()
    return summary


def run_keeping_session(
    options: Options, world: World | None = None, owns_heap: bool = True, rates: Sequence[float] = ()
) -> tuple[dict[str, Any], Session]:
    """For a caller that goes on using the model, and closes the session itself.

    Every process of the world does the same, but only its leader touches the run folder.
    """
    world = world or World()
    if (options.popart.execution_report or options.popart.gc_profile) and backend_of(options) == "popart":
        step_size = options.update_size * options.run.batches_per_step  # a profile holds one step
        options = options.replace(
            training_steps=1, max_examples=step_size, epochs_inference=1, warmup_requests=0, no_validation=True
        )
    with ExitStack() as stack, ExitStack() as on_failure:
        # A folder that exists is locked before it is read. A new one is made only once the input has proved sound.
        folder = resumed = None
        with world.starting.refusing_together():
            if world.leads and options.report.wandb:
                import_wandb()
            if world.leads and (folder := chosen_folder(options)):
                folder = stack.enter_context(locked_folder(options)) if folder.exists() else None
                resumed = _newest_step(Store(folder), options) if folder and options.checkpoint.resume else None
        resumed = world.starting.broadcast(resumed)
        job, run_spec = _set_up_in_turn(options, world, resumed)
        with world.starting.refusing_together():
            in_pytorch = choose_backend(run_spec.runtime, job.spec) == "pytorch"
            if owns_heap and in_pytorch and choose_device(options.hardware).type == "cpu":
                keep_freed_pages()
            results = job.options.for_validation().fine_tuning.squad_results_dir
            scores_squad = job.evaluation and Scope.SQUAD in job.task.scopes and not options.random_data
            if world.leads and scores_squad and results:
                claim_results_folder(user_path(results))
            session = on_failure.enter_context(closing(compile_session(run_spec)))
            _describe(job, run_spec, session, resumed is not None)
            if world.leads:
                folder = folder or stack.enter_context(locked_folder(options))
                if job.training and resumed is None and job.spec.head.task != "PRETRAINING":
                    write_held_out(folder, job.task.settings.held_out, _learned_rows(job))
                if isinstance(job.task, PairsTask) and job.task.negatives is not None:
                    write_negatives(folder, job.task.negatives)
        folder = Path(world.starting.broadcast(str(folder)))
        if options.popart.compile_only and Scope.IPU in session.scopes:
            write_config(folder, job.options)
            session.compile_only(folder)
            mark(folder, ["graph.onnx"])
            figures: dict[str, Any] = {"steps": 0, "scores": {"examples": 0}}
        elif run_spec.plan:
            assert isinstance(session, TrainingSession)
            figures = Training(job, run_spec.plan, session, folder, resumed, rates).run()
            if job.distillation and figures["finished"]:
                figures["distillation"] = compare_with_teacher(job, session.weights())
        else:
            figures = run_inference(job, run_spec, session, folder)
        if figures["scores"]["examples"] and job.task.best_score[0] in figures["scores"]:
            log.info(f"Scores: {describe_scores(figures['scores'])}")
            if "bm25" in figures["scores"]:
                log_ranking_table(figures["scores"], figures.get("scores_before"))
            if "scores_before" in figures:
                log_change(job, figures)
        if figures.get("finished") and not options.checkpoint.no_model_save:
            log.info(f"The model is in {folder / 'model'}.")
        summary = {"format_version": 1, "version": __version__, **session.description, **figures}
        summary |= {"peak_memory_gb": max(world.everyone.all_gather(peak_memory_gb())), "run_dir": str(folder)}
        if intervals := summary.get("scores", {}).pop("intervals", None):  # which are no scores themselves
            summary["intervals"] = intervals
        if summary["scores"]["examples"] and (scored := job.evaluation or job.training):
            summary["scored_rows"] = _digest_of_rows(job, scored)
        if world.leads:
            write_owned_json(folder, "summary.json", summary)
        on_failure.pop_all()
        return summary, session


def _learned_rows(job: Job) -> frozenset[int]:
    """The fingerprints of a table's rows that the model will have trained on, in this run or before it."""
    table = job.distillation.labelled if job.distillation and Scope.TABLE in job.scopes else job.table
    return job.learned.union(map(fingerprint, job.task.texts_of(table) if table else ()))


def _digest_of_rows(job: Job, scored: CheckedIds) -> str:
    """By which `plot` knows whether two runs' scores can be compared. It is the same for any tokenizer and order."""
    texts = [] if job.options.random_data else job.task.texts_of(scored.whole)
    return digest_of(sorted(map(fingerprint, texts))) if texts else scored.digest()


def _set_up_in_turn(options: Options, world: World, resumed: int | None) -> tuple[Job, RunSpec]:
    """The first process of each machine prepares the data, and the others then find it in the cache."""
    saved = None if resumed is None else Store(user_path(options.checkpoint.run_dir or "")).path(resumed)
    chosen = None
    if saved and world.leads:
        chosen = choices_of_run(saved.parents[1]) | split_of_run(saved) | negatives_of_run(saved.parents[1])
    chosen = world.starting.broadcast(chosen)
    for is_first in (True, False):
        with world.starting.refusing_together():
            if is_first == (world.leads or world.local_index == 0):
                in_turn = options if is_first else options.replace(overwrite_cache=False)
                # Another machine need not see the run folder: it sets up as for a fresh run, and is sent the rest.
                checkpoint = open_step(saved) if saved and saved.is_dir() else starting_checkpoint(in_turn)
                job = dataclasses.replace(set_up(in_turn, checkpoint, chosen), world=world)
                run_spec = run_spec_of(job)
                for opened in filter(None, (checkpoint, job.checkpoint)):
                    opened.release_weights()
    if world.everyone.size > 1:
        check_same_run(job, run_spec.plan)
    return job, dataclasses.replace(run_spec, weights=world.everyone.broadcast_tensors(run_spec.weights))


def run_spec_of(job: Job) -> RunSpec:
    trained = trained_tensors(job.options, job.spec) if job.training else {}
    plan = training_plan(job.options, len(job.training)) if job.training else None
    weights, task = starting_weights(job) if job.world.leads else {}, job.loss_spec
    fields = {"objectives": task.objectives, "trained": trained, "watched": task.watched, "world": job.world}
    return run_spec_from(job.options, job.spec, weights, plan=plan, dataset=job.training, **fields)


def _newest_step(store: Store, options: Options) -> int | None:
    if not options.trains:
        raise InputError(f"--resume continues training. To score that run, use --init-from {store.run_folder} instead.")
    step = store.newest_whole()
    if step is None and store.steps():
        raise InputError(
            f"{store.run_folder}: every checkpoint is damaged. Restore one, or start in another --run-dir."
        )
    return step


def _describe(job: Job, run_spec: RunSpec, session: Session, resumes: bool) -> None:
    options, spec, task = job.options, job.spec, job.task
    held = {
        Scope.CHECKPOINT: job.checkpoint is not None,
        Scope.RESUME: resumes,
        Scope.VALIDATION: options.trains and job.evaluation is not None,
    }
    files = [file for file in (*job.training_files, *job.evaluation_files)[:100] if file_kind(file) == "text"]
    formats = {file_format(file, task.processor.reading) for file in files}
    formats |= {Format.DELIMITED} if Scope.LABELLED in task.scopes and Format.TEXT in formats else set()
    scopes = {*job.scopes, *session.scopes, *(scope for scope, holds in held.items() if holds)}
    note_idle_options(options, scopes.union(*map(reading_scopes, formats)))
    layers = (
        f"{spec.num_layers - 1} layers and one that pools"
        if has_pooling_layer(options, spec)
        else f"{spec.num_layers} layers"
    )
    log.info(
        f"{spec.family.title} with {layers}, width {spec.hidden_size}, {spec.attention_heads} heads "
        f"and {spec.vocab_length:,} embedding rows, on sequences of up to {options.data.sequence_length} tokens."
    )
    for line in parameter_table(spec, run_spec.trained):
        log.info(f"  {line}")
    announce(session.description, spec, run_spec.runtime.trains)


def backend_of(options: Options) -> str:
    """The model is opened for this only where it might be one that IPUs cannot run."""
    runtime = runtime_of(options)
    backend = choose_backend(runtime)
    if backend != "popart" or options.hardware.backend != "auto":
        return backend
    checkpoint = starting_checkpoint(options)
    head = task_head(with_models(options, checkpoint))
    return choose_backend(runtime, ModelSpec(family_of(options, checkpoint), head))


def in_processes(options: Options, work: Work) -> dict[str, Any]:
    """Do the work in each process, and give this one's result."""
    unbind_thread()  # The tokenizer's threads and the data workers start from this one.
    place, backend = place_in_job(os.environ), backend_of(options)
    if backend != "pytorch":
        if place:
            raise InputError(f"The {backend} back end is one process. Start it without a launcher.")
        return work(options, World())
    if has_engine() and (options.hardware.device == "cpu" or not has_usable_gpu()):
        chosen_instruction_set(options.hardware.kernels)  # A wrong one is refused before any data is prepared.
    if place:
        return _take_part(_fit_launcher(options, place), work, place)
    size = _local_replicas(options) * options.parallel.pipeline_stages
    if size == 1:
        return work(options, World())
    part = partial(_take_part, options, work)
    with local_processes(size, part) as leader:
        return part(leader)


def _take_part(options: Options, work: Work, place: Place) -> dict[str, Any]:
    if place.rank:
        setup_logging("ERROR")
    on_gpus = options.hardware.device != "cpu" and has_usable_gpu()  # a refusal waits until all have met
    with joined_world(place, options.parallel.pipeline_stages, on_gpus) as world:
        return work(options, world)


def _fit_launcher(options: Options, place: Place) -> Options:
    if "TORCHELASTIC_RUN_ID" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
        end_with_parent(os.getppid())
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        del os.environ["OMP_NUM_THREADS"]  # torchrun's default, which would leave cores idle
    replicas = max(1, place.size // options.parallel.pipeline_stages)
    options = options.with_values(Layer.DEFAULTS, replication_factor=replicas)
    if options.run.replication_factor != replicas and place.rank == 0:
        log.warning(
            f"--replication-factor is {options.run.replication_factor}, but the launcher started {replicas} replicas. "
            f"They share updates of {options.update_size:,} examples, so the result is the same."
        )
    return options


def _local_replicas(options: Options) -> int:
    replicas, stages = options.run.replication_factor, options.parallel.pipeline_stages
    if choose_device(options.hardware).type == "cpu":
        started = min(replicas, max(_FEW_REPLICAS, usable_cores() // stages))
        if started < replicas:
            log.warning(
                f"{usable_cores()} cores are too few for {replicas} replicas, so {started} share the same updates."
            )
        elif started * stages > usable_cores():
            log.warning(f"{started * stages} processes on {usable_cores()} cores will slow each other down.")
        return started
    gpus = torch.cuda.device_count()
    if gpus < stages:
        raise InputError(f"--pipeline-stages {stages} needs a GPU for each stage, and there are {gpus}. Lower it.")
    if gpus < replicas * stages:
        log.warning(f"There are GPUs for {gpus // stages} of the {replicas} replicas, which share the same updates.")
    return min(replicas, gpus // stages)
