"""A checkpoint as the model that it is, for the commands that do not train: `predict` and `convert`."""

from dataclasses import dataclass

from briskbert.base.errors import InputError
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.fitting import fit_weights, silence_spare_rows
from briskbert.checkpoint.heads import stated_class
from briskbert.config.bert_config import BertConfig, Head
from briskbert.config.options import Options
from briskbert.data.tokenizer import Tokenizer
from briskbert.job.setup import refuse_untrained, settle_options, starting_checkpoint
from briskbert.job.vocabulary import given_tokenizer, word_table_rows
from briskbert.model.weights import Weights


@dataclass
class SavedModel:
    options: Options
    checkpoint: Checkpoint
    config: BertConfig
    weights: Weights
    tokenizer: Tokenizer | None


def open_model(options: Options, head: Head | None = None, serving: bool = False) -> SavedModel:
    """With the checkpoint's own head, unless another is asked for.

    A model that is `serving` may still give logits where its head or its tokenizer would make its answers wrong.
    """
    checkpoint = starting_checkpoint(options)
    if checkpoint is None:
        raise InputError("No model is named. Give --init-from a run folder, a checkpoint or a hub name.")
    if not (serving and stated_class(checkpoint.stated) == "BertForSequenceClassification"):
        checkpoint.refuse_other_head()
    options = settle_options(options, checkpoint, reads_texts=serving)
    tokenizer = given_tokenizer(options, checkpoint)
    if tokenizer is None and not serving:
        checkpoint.refuse_other_tokenizer()
    head = head or checkpoint.head
    config = BertConfig.from_options(
        options.model,
        head,
        (checkpoint.labels or ("0",)) if head in (Head.CLASSIFIER, Head.REGRESSOR) else (),
        vocab_length=word_table_rows(options, tokenizer, checkpoint),
        segment_types=checkpoint.settings["segment_types"],
    )
    fitted = fit_weights(checkpoint, config, options.run.seed, keep_other_head=True)
    refuse_untrained(checkpoint, fitted.fresh)
    if tokenizer:
        silence_spare_rows(fitted.weights, len(tokenizer))
    return SavedModel(options, checkpoint, config, fitted.weights, tokenizer and tokenizer.cropped(config.vocab_length))
