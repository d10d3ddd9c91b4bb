"""Fine-tune, pretrain or benchmark BERT and its family.

  briskbert --task classification --init-from google-bert/bert-base-uncased \\
      --input-files reviews.csv --validation-split 0.1 --run-dir reviews
  briskbert predict --init-from reviews "The soup was excellent."
  briskbert --config pretrain_modern_tiny --input-files corpus/

Tasks:    classification, regression, multi_label, tagging, embedding, reranking, squad,
          pretraining
Presets:  ner, multi_label, embedding, squad_base, glue_mrpc, pretrain_modern_base and
          more. Without files, a preset runs on sample data. Flags beat the preset.
"""

from collections.abc import Sequence

from briskbert.base.version import __version__
from briskbert.cli import COMMANDS
from briskbert.cli.common import start
from briskbert.config.flags import Parser, options_from

_COMMONEST = {
    "--task NAME": "What to learn.",
    "--init-from MODEL": "A hub name, a run folder or a checkpoint to start from.",
    "--input-files FILE ...": "Tables, CoNLL files, span exports or a corpus.",
    "--validation-files FILE": "Data to score the model on.",
    "--validation-split X": "Or hold this share of the rows out.",
    "--folds K": "Or score every row by cross-validation, and list wrong labels.",
    "--target-accuracy X": "Mark answers unsure, so that this share of the others is right.",
    "--run-dir FOLDER": "Where the model, scores and mistakes go.",
    "--resume": "Go on with the run in that folder.",
    "--config PRESET": "A shipped preset, or a JSON or YAML file of options.",
    "--text-columns NAME ...": "The columns of text. Default: detected.",
    "--label-column NAME": "The column of labels. Default: detected.",
    "--epochs N": "Passes over the data. Default: suited to the data.",
    "--learning-rate X": "The peak rate. Default: suited to the model.",
    "--batch-size N": "Examples in an update. [32]",
    "--sequence-length N": "Most tokens in a text. Default: suited to the texts.",
    "--long-texts WAY": "Read only the head or tail of longer ones. Default: all of it.",
    "--class-weights balanced": "Make rare labels count as much as common ones.",
    "--early-stopping N": "Stop after so many epochs without a better score.",
    "--best-score NAME": "The score that picks the best checkpoint.",
    "--teacher MODEL": "Learn a larger model's answers, even without labels.",
    "--dtype int8": "Train or answer faster on a CPU.",
    "--no-training": "Only score the model.",
    "--low-latency-inference": "Time the model, one request at a time.",
}


def main(arguments: Sequence[str]) -> None:
    commands = "".join(f"\n  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    parser = Parser(
        "", f"{__doc__}\nCommands, each with its own --help:{commands}\n", usage="%(prog)s [command] [options]"
    )
    parser.add_argument("--version", action="version", version=f"briskbert {__version__}")
    parser.add_options()
    parser.shorten_help(_COMMONEST)
    options = options_from(parser.parse(arguments, COMMANDS))
    start(options)

    from briskbert.training.run import run

    run(options)
