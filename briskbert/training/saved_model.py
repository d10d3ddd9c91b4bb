"""A saved model that answers a whole set for a run, as a teacher does. The cache keeps its outputs."""

import dataclasses
import json
import logging
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from briskbert.backends import choose_backend, open_session
from briskbert.backends.pytorch.gpus import has_usable_gpu
from briskbert.backends.session import check_finite, in_batches
from briskbert.base.errors import InputError
from briskbert.base.journal import Journal
from briskbert.base.log import Progress
from briskbert.base.native import has_engine, instruction_sets
from briskbert.base.version import __version__
from briskbert.checkpoint.model_config import config_json
from briskbert.config.catalog import Values
from briskbert.config.options import Options
from briskbert.config.resolve import make_options
from briskbert.data.cache import Cache, Facts
from briskbert.data.examples import Array, Dataset, Logits, digest_of
from briskbert.serve.load import CheckedIds, open_model, runtime_of
from briskbert.spec.heads import Rows

log = logging.getLogger(__name__)
_EXAMPLES_AT_ONCE = 64


class SavedModel:
    def __init__(self, name: str, run: Options, role: str, values: Values) -> None:
        """It runs on the run's device, with these further options. Messages and the cache call it by its `role`."""
        self.name, self._role, self.cache = name, role, Cache.of(run.data)
        of_run = {key: run[key] for key in ("device", "kernels", "threads", "cache_dir")}
        options = make_options(init_from=name, low_latency_inference=True, **of_run | values)
        self.options, self.checkpoint, model = open_model(options, serving=True)
        self.checkpoint.refuse_other_head()
        if model.tokenizer is None:
            self.checkpoint.refuse_other_tokenizer()
            raise InputError(f"{name}: the {role} comes without a vocabulary. `convert --vocab-file` adds one.")
        self.spec, self.weights, self.tokenizer = model.spec, model.weights, model.tokenizer
        self.stored_options = model.stored_options
        settings = json.dumps(config_json(dataclasses.replace(model, other_settings={})), sort_keys=True)
        self.digest = digest_of(settings, self.spec.embedding, self.tokenizer.fingerprint, *model.weights.values())

    def outputs(self, dataset: Dataset) -> tuple[Logits, Array]:
        """Each output's rows for the whole set, and [examples + 1] offsets into them."""
        checked = CheckedIds.of(dataset, self.spec, self.tokenizer, self.options)
        blocks = (range(len(checked))[at : at + _EXAMPLES_AT_ONCE] for at in range(0, len(checked), _EXAMPLES_AT_ONCE))
        batches = ((checked.example(index, 0) for index in block) for block in blocks)
        inputs = [
            digest_of(*(part for each in batch for part in (len(each), each.ids, each.segments))) for batch in batches
        ]
        key = [self.digest, digest_of(inputs), self._rounding()]
        entry = self.cache.get(self._role, key, lambda folder: self._answer(checked, folder), resumes=True)
        shapes = entry.facts["shapes"]
        outputs = {name: entry.array(f"{name}.bin", "<f4").reshape(-1, *shape) for name, shape in shapes.items()}
        return outputs, entry.array("offsets.bin", "<i8")

    def _rounding(self) -> list[object]:
        """All else that the last digits of its outputs depend on."""
        hardware = self.options.hardware
        backend = choose_backend(runtime_of(self.options), self.spec)
        on_gpu = backend == "pytorch" and hardware.device != "cpu" and has_usable_gpu()
        machine = torch.cuda.get_device_name() if on_gpu else instruction_sets() if has_engine() else []
        return [__version__, torch.__version__, backend, hardware.dtype, hardware.kernels, machine]

    def _answer(self, dataset: Dataset, folder: Path) -> Facts:
        """Goes on from what an interrupted pass has left in the folder."""
        names, by_token, total = self.spec.head.logit_names, self.spec.head.reads(Rows.TOKENS), len(dataset)
        journal = Journal(folder / "journal.json", [folder / f"{name}.bin" for name in (*names, "offsets")])
        if not journal.is_sound():
            journal.forget()
        journal.rewind()
        done, rows = journal.facts.get("examples", 0), journal.facts.get("rows", 0)
        earlier = f", and goes on after the first {done:,}" if done else ""
        log.info(f"The {self._role} answers {total:,} examples{earlier}. The cache keeps its answers for later runs.")
        session = open_session(runtime_of(self.options), self.spec, self.weights)
        with closing(session), closing(Progress(log, done / total)) as progress:
            try:
                for batch, logits in in_batches(session.infer, dataset, _EXAMPLES_AT_ONCE, done):
                    examples = batch.examples
                    check_finite(logits.values(), self.name)
                    offsets = np.cumsum([rows, *(len(each) if by_token else 1 for each in examples)], dtype="<i8")
                    chunks = [logits[name].astype("<f4").tobytes() for name in names]
                    chunks.append(offsets[1 if done else 0 :].tobytes())
                    done, rows = done + len(examples), int(offsets[-1])
                    shapes = {name: logits[name].shape[1:] for name in names}
                    journal.append(chunks, {"examples": done, "rows": rows, "shapes": shapes})
                    progress.show(f"The {self._role} has answered {done:,} of {total:,}", done / total)
            finally:
                journal.save()
        return {"shapes": journal.facts["shapes"]}
