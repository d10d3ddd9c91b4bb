"""`prepare --output-file`: a corpus as the 2020 application's .bin rows."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from briskbert.base.errors import InputError
from briskbert.base.files import atomic, refuse_existing
from briskbert.base.progress import progress_bar
from briskbert.base.randomness import Stream, generator
from briskbert.data.masking import Masker
from briskbert.data.readers.popart_rows import encode_row
from briskbert.job.setup import Job

log = logging.getLogger(__name__)


def write_rows(job: Job, paths: Sequence[Path], pad_position: int) -> None:
    """Each file holds its share of the examples once for each copy, so that every epoch's slice has each text once."""
    options, dataset = job.options, job.training
    if dataset is None or job.tokenizer is None or not job.spec.predicts_words:
        raise InputError("--output-file writes pretraining rows. Give it a corpus, and no other --task.")
    vocabulary = (
        None if options.data.vocab_file or job.checkpoint else paths[0].with_name(f"{paths[0].stem}-vocabulary")
    )
    for path in filter(None, [*paths, vocabulary]):
        refuse_existing(path, "--output-file")
    length, slots, copies = options.data.sequence_length, options.mask_tokens, options.pretraining.duplication_factor
    masker = Masker(job.tokenizer, options.pretraining.mlm_prob, slots, whole_words=False)
    with progress_bar("Writing", copies * len(dataset), " rows") as bar:
        for number, path in enumerate(paths):
            with atomic(path) as scratch, open(scratch, "wb") as stream:
                for copy in range(copies):
                    rng = generator(options.run.seed, Stream.ORDER, copy, number)
                    for index in rng.permutation(np.arange(number, len(dataset), len(paths))).tolist():
                        example = dataset.example(index, copy)
                        masker.add(example, len(example) - len(example.masked) - (length - slots), rng)
                        stream.write(encode_row(example, length, slots, pad_position).tobytes())
                        bar.update()
    log.info(
        f"Wrote {copies * len(dataset):,} rows. Read them with --sequence-length {length} --mask-tokens {slots} "
        f"--duplication-factor {copies}."
    )
    if vocabulary:
        job.tokenizer.save(vocabulary, job.spec.max_positional_length)
        log.info(f"Their vocabulary is in {vocabulary}, for --vocab-file.")
