"""Every option that is not about IPUs. Flags, preset keys, help and docs/options.md all derive from these fields."""

from dataclasses import dataclass

from briskbert.base.cores import THREAD_LIMIT
from briskbert.config.declare import Overrides, Schedule, Scope, free_option, option

GLUE_TASKS = ("COLA", "MNLI", "MRPC", "QNLI", "QQP", "RTE", "SST-2", "STS-B", "WNLI")
_OF_TABLES = ("CLASSIFICATION", "REGRESSION", "MULTI_LABEL")
TASKS = ("PRETRAINING", "SQUAD", *_OF_TABLES, "TAGGING", "NER", "EMBEDDING", "RERANKING", *GLUE_TASKS)
ACTIVATIONS = ("Gelu", "GeluErf", "SGelu", "LRelu", "Relu", "Silu")
_MOMENT_TYPES = ("FLOAT", "BFLOAT16", "FLOAT16")


@dataclass(frozen=True)
class RunOptions:
    """The run"""

    task: str = option("PRETRAINING", "What to train or run. A fine-tuned model keeps its own.", choices=TASKS)
    defaults: str = option(
        "current",
        "Whose defaults fill the options left out. A preset with `popart_dtype` implies 2020.",
        choices=("current", "2020"),
    )
    seed: int = option(1984, "Fixes the initial weights, the order, the pairs, the masks and dropout.", least=0)
    epochs: int = free_option(
        3, "Passes over the data. Left out in fine-tuning, it is raised for a small table.", least=0
    )
    training_steps: int | None = free_option(None, "Length of the run in steps, over any `epochs`.", least=1)
    batch_size: int = free_option(32, "An update is batch size x accumulation x replicas examples.", least=1)
    gradient_accumulation_factor: int = free_option(1, "Multiplies the examples of an update.", least=1)
    replication_factor: int = free_option(
        1,
        "Data-parallel copies, a process each. Multiplies the examples of an update. Default: the launcher's.",
        least=1,
    )
    batches_per_step: int = option(1, "Updates in a step, the unit of schedules, logs and saves.", least=1)
    continue_training_from_epoch: int = free_option(
        0, "Start the counters, schedules and data at this epoch. Loads no weights.", least=0
    )
    inference: bool = free_option(False, "Run forward passes only, timed and scored.")
    low_latency_inference: bool = free_option(
        False,
        "Inference on the quickest path: the native engine on a CPU, CUDA graphs on a GPU. Default batch size: 1.",
    )
    warmup_requests: int | None = free_option(
        None,
        "Untimed requests before the timed ones. Default: 10 for low latency, else none.",
        least=0,
        scope=Scope.INFERENCE,
    )
    realtime_scheduler: bool = free_option(
        False, "Ask the kernel for real-time priority while timing.", scope=Scope.INFERENCE
    )
    epochs_inference: int = free_option(1, "Passes over the data in inference.", least=1, scope=Scope.INFERENCE)
    inference_lm_perplexity: bool = free_option(False, "Add perplexity to inference lines.", scope=Scope.PRETRAINING)
    no_training: bool = free_option(False, "Go straight to validation.")


@dataclass(frozen=True)
class ModelOptions:
    """Model (a checkpoint brings its own)"""

    architecture: str | None = free_option(
        None,
        "The family of a model that starts at random. Default: bert. modernbert brings the defaults of its base model.",
        choices=("bert", "modernbert"),
    )
    num_layers: int = option(12, "Encoder layers.", least=1, below=1000)
    hidden_size: int = option(768, "Encoder width.", least=1, below=10**5)
    attention_heads: int = option(12, "Heads in each layer.", least=1)
    ff_size: int | None = option(
        None,
        "Feed-forward width. Default: 4 x hidden size, or 1.5 x with a gate.",
        least=1,
        below=10**6,
        aliases=("ff_size__",),
    )
    vocab_length: int | None = option(
        None, "Rows of the word table; higher ids become [UNK]. Default: the vocabulary's size.", least=6, below=10**7
    )
    max_positional_length: int = option(
        512, "The most tokens that the model takes. A checkpoint's position table can grow.", least=2, below=10**6
    )
    positional_embedding_init_fn: str = option(
        "DEFAULT",
        "Starting values of the position table.",
        choices=("DEFAULT", "TRANSFORMER", "SIMPLIFIED"),
        scope=Scope.POSITION_TABLE,
    )
    local_attention: int = option(
        128, "A local layer's window: a token sees those at most half of it away.", least=1, scope=Scope.LOCAL_LAYERS
    )
    activation_type: str = option(
        "Gelu",
        "Gelu is Google's tanh form, GeluErf Hugging Face's exact one, SGelu x * sigmoid(1.702x), Silu x * sigmoid(x).",
        choices=ACTIVATIONS,
    )
    relu_leak: float = option(0.1, "Slope of LRelu below zero.", scope=Scope.LRELU)
    layer_norm_eps: float = option(1e-12, "Added to the variance in each layer norm.", positive=True)
    dropout_prob: float = option(0.1, "Dropout rate.", least=0, below=1)
    attn_dropout_prob: float | None = option(
        None, "Dropout rate of attention probabilities. Default: the dropout rate.", least=0, below=1
    )
    no_dropout: bool = option(False, "Turn off all dropout.")
    no_attn_dropout: bool = option(False, "Turn off attention dropout.")
    attention_bias: bool = option(True, "Give the attention projections biases.")
    no_cls_layer: bool = option(False, "Leave out the MLM head's dense layer and norm.", scope=Scope.PRETRAINING)
    projection_bias: bool = option(True, "Give the MLM decoder a bias.", scope=Scope.PRETRAINING)
    update_embedding_dict: bool = option(
        True, "False, or the bare flag, stops the lookup's gradient. The tied decoder still trains the table."
    )
    quantization_aware: bool = option(False, "Train with int8 rounding in the encoder, and learn its scales.")
    no_mask: bool = free_option(False, "Padding is never attended.", scope=Scope.NOTHING)


@dataclass(frozen=True)
class DataOptions:
    """Data"""

    input_files: tuple[str, ...] = free_option(
        (), "Files, folders or globs. Default: the shipped sample data.", aliases=("input_file",)
    )
    validation_files: tuple[str, ...] = free_option((), "Scored at the end, and every `steps_per_validation`.")
    encoding: str | None = free_option(
        None, "Such as cp1250 or shift_jis. Default: Unicode or Windows-1252, detected.", scope=Scope.TEXT_FILES
    )
    delimiter: str | None = free_option(
        None, "One character, `tab`, or `none` for whole lines. Default: detected.", scope=Scope.DELIMITED
    )
    sheet: str | None = free_option(
        None, "A sheet's name or number from 1, or the JSON key that holds the rows.", scope=Scope.SHEETS
    )
    max_examples: int | None = free_option(
        None, "Use only the first so many examples or questions of each set.", least=1, aliases=("max_samples",)
    )
    sequence_length: int = option(
        128, "Most tokens in a sequence. Left out in fine-tuning, it is raised for long texts.", least=5, below=10**6
    )
    vocab_file: str | None = free_option(
        None, "A vocab.txt, tokenizer.json, model folder or hub name. Default: the checkpoint's, or one learned."
    )
    new_vocab_size: int | None = free_option(
        None,
        "Size of a learned vocabulary, filled up with unused tokens. Default: what the text gives, up to 30,522.",
        least=50,
        below=10**7,
    )
    do_lower_case: bool | None = option(None, "Lower-case the text. Default: what the vocabulary needs.")
    strip_accents: bool | None = free_option(
        None, "False keeps accents and vowel marks. Default: the vocabulary's way, or as `do_lower_case`."
    )
    shuffle: bool = option(True, "Draw a new order each epoch.")
    no_drop_remainder: bool = option(True, "Keep an epoch's last, smaller step.")
    generated_data: bool = option(False, "Use random full-length rows, one step an epoch, and no files.")
    synthetic_data: bool = option(False, "Like generated data; an IPU makes the rows itself.")
    cache_dir: str | None = free_option(None, "Where prepared data is kept. Default: ~/.cache/briskbert.")
    overwrite_cache: bool = free_option(False, "Prepare the data again.")
    sample_config: Overrides | None = free_option(
        None, "Options that shorten a preset when it runs on the sample data."
    )
    mpi_size: int = option(1, "Train on one of so many shards of the data.", least=1)
    mpi_rank: int = option(0, "Which shard.", least=0)
    mpi_distributed: bool = free_option(
        False, "The ranks of mpirun always join one job.", scope=Scope.NOTHING, aliases=("use_popdist",)
    )
    epochs_to_cache: int = free_option(0, "Data is memory-mapped, and shuffled across files.", scope=Scope.NOTHING)


@dataclass(frozen=True)
class PretrainingOptions:
    """Pretraining"""

    mask_tokens: int | None = option(
        None,
        "Most predicted tokens in a sequence; .bin rows must match. Default: 20 for each 128 tokens.",
        least=1,
        scope=Scope.PRETRAINING,
    )
    mlm_prob: float = option(0.15, "Share of tokens to predict.", positive=True, below=1, scope=Scope.TEXT)
    whole_word_masking: bool = option(False, "Mask all pieces of a word together.", scope=Scope.TEXT)
    word_frequency_bias: bool = option(
        False, "Start a fresh decoder's bias from the corpus's word frequencies.", scope=Scope.FRESH_DECODER
    )
    next_sentence: bool = option(True, "Train on pairs, with next-sentence prediction.", scope=Scope.PRETRAINING)
    text_field: str = option("text", "The field or column of a corpus that holds the text.", scope=Scope.TEXT)
    language: str = option("en", "Language code for sentence splitting.", scope=Scope.TEXT)
    duplication_factor: int = option(
        1, "Each epoch reads the next of so many equal slices of every file.", least=1, scope=Scope.ROWS
    )


@dataclass(frozen=True)
class FineTuningOptions:
    """Fine-tuning"""

    text_columns: tuple[str, ...] = free_option(
        (), "The columns of text, by name or by number from 1. Default: detected.", scope=Scope.COLUMNS
    )
    label_column: str | None = free_option(
        None,
        "By name or by number from 1. For a search, `none` says that all pairs match. Default: detected.",
        scope=Scope.LABELLED,
    )
    label_columns: tuple[str, ...] = free_option(
        (), "A column for each label, each annotator, or each of a row's labels. Default: detected.", scope=Scope.TABLE
    )
    label_separator: str | None = free_option(
        None,
        "What parts a cell's labels, `space`, or `none`. Default: a semicolon, bar or comma.",
        scope=Scope.MULTI_LABEL,
    )
    label_names: tuple[str, ...] = free_option(
        (), "What the labels 0, 1, 2 and so on mean: the names, or a file with one on each line.", scope=Scope.LABELS
    )
    positive_label: str | None = free_option(
        None,
        "The class by which pairs are ranked. Of two classes, also the one whose F1 and AUC are given. For embeddings, "
        "the class of the pairs that match.",
        scope=Scope.CLASSES,
    )
    value_activation: str | None = free_option(
        None,
        "What turns a model's one output into its `value` or `score`. Default: what its files state.",
        choices=("identity", "sigmoid"),
        scope=Scope.VALUES,
    )
    span_offsets: str | None = free_option(
        None,
        "What a span's start and end count. With `-lf`, CR LF counts once; with `-inclusive`, the end is part of the "
        "span. Default: the count under which the file's spans fit.",
        choices=(
            *("characters", "utf16", "utf8", "characters-lf", "utf16-lf"),
            *("characters-inclusive", "words", "words-inclusive"),
        ),
        scope=Scope.TAGGING,
    )
    tag_level: str | None = free_option(
        None,
        "Whether a tag is read from each word or each token. Default: the model's, or tokens if the entities that it "
        "learns end inside words.",
        choices=("words", "tokens"),
        scope=Scope.TAGGING,
    )
    tag_scheme: str | None = free_option(
        None,
        "Whether tags without `B-` or `I-` mark entities beside `O`, or are plain ones such as parts of speech. "
        "Default: detected.",
        choices=("entities", "plain"),
        scope=Scope.TAGGING,
    )
    word_spacing: str = free_option(
        "written",
        "How a file's words become a text: as people write them, or with a space between each two.",
        choices=("written", "spaces"),
        scope=Scope.TAGGING,
    )
    label_threshold: float | None = option(
        None,
        "The least probability at which a label applies. Default: the model's, searched in training, or 0.5.",
        positive=True,
        below=1,
        scope=Scope.MULTI_LABEL,
    )
    answer_threshold: float | None = option(
        None,
        "An answer with a lower probability has `unsure: true`. Default: the one that the model stores, if any.",
        positive=True,
        below=1,
        scope=Scope.ONE_CLASS,
    )
    target_accuracy: float | None = option(
        None,
        "Store the `answer_threshold` above which this share of the answers is right.",
        positive=True,
        below=1,
        scope=Scope.TARGET,
    )
    calibrate: bool = option(
        True, "Make the probabilities true, on rows that the model has not learned.", scope=Scope.CALIBRATION
    )
    folds: int | None = option(
        None,
        "Score every row by cross-validation in so many folds, list the suspect labels, and then train on all rows.",
        least=2,
        below=1000,
        scope=Scope.FOLDS,
    )
    head_start: str | None = option(
        None,
        "Whether a new head, or a new label, starts as logistic regression or at random. Default: `data` for under "
        "20,000 single texts, or 200,000 with a sentence encoder, unless a preset states the recipe.",
        choices=("data", "random"),
        scope=Scope.NEW_HEAD,
    )
    class_weights: tuple[str, ...] = option(
        (),
        "`balanced` makes rare labels count as much as common ones. Or give entries such as spam=3.",
        scope=Scope.CLASSES,
    )
    long_texts: str | None = option(
        None,
        "What is read of a text that is too long. `cut` cuts it on the tokenizer's side. Default: the model's stored "
        "choice, or else windows for one text to label and for a passage to rank, and cut for other pairs and vectors.",
        choices=("windows", "cut", "head", "tail", "both"),
        scope=Scope.LONG_TEXTS,
    )
    pooling: str | None = option(
        None,
        "How a text's tokens become one vector. Default: the model's way, or the mean for embeddings and for a head "
        "that starts from the data.",
        choices=("mean", "cls", "max"),
        scope=Scope.POOLING,
    )
    prompt: str | None = free_option(
        None, "What is put before each text, such as `query: `. Default: the model's.", scope=Scope.PREDICT
    )
    prompt_name: str | None = free_option(None, "One of the model's prompts, by its name.", scope=Scope.PREDICT)
    query_prompt: str | None = option(
        None, "What is put before each query. A trained model keeps it. Default: the model's.", scope=Scope.PROMPTS
    )
    document_prompt: str | None = option(None, "The same, for each document or passage.", scope=Scope.PROMPTS)
    dimensions: int | None = option(
        None,
        "Keep the first so many numbers of each vector, in answers and scores.",
        least=1,
        scope=Scope.EMBEDDING,
    )
    matryoshka_dimensions: tuple[int, ...] = option(
        (),
        "Also train vectors that are shortened to these lengths, and score a search with each. A teacher's student "
        "is only scored.",
        least=1,
        scope=Scope.EMBEDDING,
    )
    mine_negatives: int | None = option(
        None,
        "Search for so many hard negatives for each positive. Default: none, or 4 for a reranker whose data has none.",
        least=0,
        below=1000,
        scope=Scope.MINING,
    )
    mining_ceiling: float = option(
        0.95,
        "A candidate that reaches this share of the positive's score may well be relevant too, and is passed over.",
        positive=True,
        below=10,
        scope=Scope.MINING_MODEL,
    )
    first_stage: str | None = free_option(
        None, "The embedding model that finds a reranker's candidates. Default: BM25.", scope=Scope.FIRST_STAGE
    )
    candidates: int = option(
        30, "How many of the first stage's documents are reranked.", least=2, below=10_000, scope=Scope.CANDIDATES
    )
    header: bool | None = free_option(
        None, "Whether a table's first row names its columns. Default: detected.", scope=Scope.HEADERS
    )
    missing_labels: tuple[str, ...] = free_option(
        (),
        "The cells that mean a row has no label; `''` for none. Default: N/A, NULL and the like.",
        scope=Scope.TABLE,
    )
    empty_labels: str | None = free_option(
        None,
        "What an empty cell of labels means: `negative`, that no label applies, or `unlabelled`. Default: by the "
        "file's other cells.",
        choices=("negative", "unlabelled"),
        scope=Scope.CLASSES,
    )
    exact_labels: bool | None = free_option(
        None,
        "Whether each spelling is a class of its own. Default: not, unless two may differ in meaning.",
        scope=Scope.LABELS,
    )
    validation_split: float = option(
        0.0,
        "Share of the rows to hold out when there are no validation files. Default: none, or a teacher's.",
        least=0,
        below=1,
        scope=Scope.SPLIT,
    )
    split_seed: int | None = free_option(
        None,
        "Fixes the held-out rows. Default: the seed, or the one of a model that is scored.",
        least=0,
        scope=Scope.SPLIT,
    )
    auc_window: int = free_option(
        1024, "Training examples in the moving AUC of two classes.", least=2, scope=Scope.TABLE
    )
    doc_stride: int | None = option(
        None,
        "Step (not overlap) from one window of a context to the next. Default: an overlap of a third of the length.",
        least=1,
        scope=Scope.SQUAD,
    )
    max_query_length: int = option(64, "Most tokens of a question.", least=1, scope=Scope.SQUAD)
    max_answer_length: int = option(30, "Most tokens of an answer.", least=1, scope=Scope.SQUAD)
    n_best_size: int = option(20, "Answers for each question in nbest_predictions.json.", least=1, scope=Scope.SQUAD)
    null_threshold: float | None = option(
        None,
        "Abstain when null score minus span score is above this. Default: the model's, or searched.",
        scope=Scope.SQUAD,
    )
    squad_results_dir: str | None = free_option(
        None, "Where predictions go. Default: the run folder.", scope=Scope.SQUAD
    )
    squad_evaluate_script: str | None = free_option(
        None, "Also score with `python SCRIPT INPUT PREDICTIONS`, which prints JSON.", scope=Scope.SQUAD
    )
    freeze: tuple[str, ...] = option(
        (),
        "Do not train these tensors: parts of our or Hugging Face's names, such as `embeddings layer.0`.",
        aliases=("freeze_list",),
    )
    head_lr_scale: float = option(1.0, "Multiplies the head's learning rate.", positive=True)
    layerwise_lr_decay: float = option(1.0, "Multiplies the learning rate once for each layer down.", positive=True)


@dataclass(frozen=True)
class DistillationOptions:
    """Distillation"""

    teacher: str | None = free_option(
        None,
        "A trained model whose answers are learned. Without `init_from`, the student starts as it.",
        scope=Scope.TRAINING,
    )
    unlabelled_files: tuple[str, ...] = free_option(
        (),
        "More texts for the teacher to answer, in any form that `predict` reads.",
        scope=Scope.TRAINING,
        aliases=("unlabeled_files",),
    )
    teacher_weight: float = option(
        0.9,
        "The teacher's share of the loss; the labels have the rest. At most 1.",
        positive=True,
        scope=Scope.TEACHER_AND_LABELS,
    )
    teacher_temperature: float = option(
        1.0,
        "Both models' logits are divided by this. Above 1, it brings out the teacher's second choices.",
        positive=True,
        scope=Scope.SOFT_LABELS,
    )


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimizer"""

    optimizer: str = option(
        "ADAMW", "ADAM adds weight decay to the gradient.", choices=("ADAMW", "ADAM", "LAMB", "SGD")
    )
    learning_rate: float = option(
        1e-4,
        "The peak rate. A schedule's entry 0 replaces it. Left out in fine-tuning, it is suited to the model.",
        least=0,
    )
    lr_schedule: str = option(
        "linear",
        "Decay after the warm-up. wsd holds the peak until `lr_decay`, so a resumed run can be made longer.",
        choices=("linear", "cosine", "constant", "wsd"),
    )
    lr_warmup: float = option(0.1, "Share of the steps spent warming up.", least=0, below=1)
    lr_decay: float = option(0.2, "Share of the steps spent decaying.", least=0, below=1, scope=Scope.WSD)
    lr_schedule_by_step: Schedule | None = option(None, "Rates such as `0:1e-4 512:5e-5`, each held until the next.")
    lr_schedule_by_epoch: Schedule | None = option(None, "The same, by epoch.")
    lr_fq: float = option(1e-3, "Peak learning rate of the int8 scales.", least=0, scope=Scope.QUANTIZATION)
    fq_tune_only: bool = option(False, "Train only the int8 scales.", scope=Scope.QUANTIZATION)
    weight_decay: float = option(0.01, "Not applied to biases and norms.", least=0, aliases=("l2_regularization",))
    loss_reduction: str = option(
        "mean", "Mean over an update's labels, or their sum as in 2020.", choices=("mean", "sum")
    )
    max_grad_norm: float = option(1.0, "Clip the global gradient norm; 0 for none.", least=0)
    clip_value: float = option(0.0, "Clip each tensor's gradient norm, before the global clip; 0 for none.", least=0)
    beta1: float = option(0.9, "Decay of the first moment.", least=0, below=1, scope=Scope.ADAM)
    beta2: float = option(0.999, "Decay of the second moment.", least=0, below=1, scope=Scope.ADAM)
    adam_eps: float = option(1e-6, "Added to the root of the second moment.", positive=True, scope=Scope.ADAM)
    m_dtype: str = option("FLOAT", "Storage of the first moment.", choices=_MOMENT_TYPES, scope=Scope.ADAM)
    v_dtype: str = option("FLOAT", "Storage of the second moment.", choices=_MOMENT_TYPES, scope=Scope.ADAM)
    max_weight_norm: float = option(10.0, "Cap on the weight norm in the trust ratio.", least=0, scope=Scope.LAMB)
    momentum: float = option(0.984375, "Share of the velocity kept at each update.", least=0, below=1, scope=Scope.SGD)
    dampening: float | None = option(
        None,
        "Gradients enter the velocity times 1 minus this. Unset or 0: the momentum.",
        least=0,
        below=1,
        scope=Scope.SGD,
    )
    loss_scaling: float = option(
        1.0,
        "Multiplies the loss against underflow, and cancels in the update. FLOAT16 on an IPU chooses its own.",
        positive=True,
        aliases=("loss_scale",),
    )
    ls_schedule_by_step: Schedule | None = option(None, "Loss scales by step.")
    ls_schedule_by_epoch: Schedule | None = option(None, "Loss scales by epoch.")


@dataclass(frozen=True)
class ValidationOptions:
    """Validation"""

    no_validation: bool = free_option(False, "Skip validation.")
    steps_per_validation: int = option(0, "Also validate every so many steps.", least=0, scope=Scope.VALIDATION)
    keep_best: bool = option(
        False, "End with the best validated weights instead of the last ones.", scope=Scope.VALIDATION
    )
    best_score: str | None = option(
        None,
        "The score that picks the best checkpoint, such as f1 or loss. Default: the task's.",
        scope=Scope.VALIDATION,
    )
    early_stopping: int = option(
        0,
        "Stop after so many validations without a better score.",
        least=0,
        scope=Scope.VALIDATION,
        aliases=("patience",),
    )
    validation_config: Overrides | None = free_option(None, "Options that differ in validation: JSON text or a file.")


@dataclass(frozen=True)
class CheckpointOptions:
    """Checkpoints"""

    init_from: str | None = free_option(None, "A run folder, checkpoint, file or hub name. The format is detected.")
    tf_checkpoint: str | None = free_option(None, "The 2020 name of `init_from` for Google's checkpoints.")
    onnx_checkpoint: str | None = free_option(None, "The 2020 name of `init_from` for PopART's checkpoints.")
    remove_prefix: tuple[str, ...] = free_option(
        (), "Leave out the checkpoint's tensors whose names start so.", scope=Scope.CHECKPOINT
    )
    remap_prefix: tuple[str, ...] = free_option(
        (), "Rename the checkpoint's tensors, each given as OLD=NEW.", scope=Scope.CHECKPOINT
    )
    checkpoint_dir: str = free_option("ckpts", "Parent of the time-stamped run folder.")
    run_dir: str | None = free_option(None, "Exactly this run folder. Refused if it holds a run, unless resuming.")
    resume: bool = free_option(
        False, "Continue from the run folder's newest whole checkpoint, or start if there is none."
    )
    no_load_optim: bool = free_option(
        False, "Resume with a fresh optimizer, whose options may differ.", scope=Scope.RESUME
    )
    no_load_rng: bool = free_option(
        False, "Resume with new dropout masks. The data goes on in order.", scope=Scope.RESUME
    )
    steps_per_save: int = free_option(
        -1, "Save every so many steps; 0 or less for never.", aliases=("checkpoint_steps",)
    )
    epochs_per_save: int = free_option(-1, "Save every so many epochs; 0 or less for never.")
    keep_checkpoints: int = free_option(3, "Keep the last so many checkpoints, and the best; 0 for all.", least=0)
    no_model_save: bool = free_option(False, "Write no checkpoints and no model.")


@dataclass(frozen=True)
class DeviceOptions:
    """Device"""

    backend: str = free_option("auto", "What runs the model.", choices=("auto", "pytorch", "popart", "engine"))
    device: str = free_option("auto", "Where it runs.", choices=("auto", "cpu", "cuda"), scope=Scope.CPU_OR_GPU)
    dtype: str = option(
        "AUTO",
        "Compute type; INT8 is for CPUs. One that the device only emulates gives way to its fastest.",
        choices=("AUTO", "FLOAT", "BFLOAT16", "FLOAT16", "INT8"),
        aliases=("popart_dtype",),
    )
    kernels: str = free_option(
        "auto",
        "The CPU kernels; `reference` is plain PyTorch.",
        choices=("auto", "reference", "portable", "avx2", "avx_vnni", "avx512", "amx", "neon", "neon_mmla"),
        scope=Scope.CPU_OR_GPU,
    )
    threads: int | None = free_option(
        None,
        "CPU threads of each process. Default: OMP_NUM_THREADS, or its share of the usable cores.",
        least=1,
        below=THREAD_LIMIT,
    )
    micro_batch_tokens: int | None = free_option(
        None,
        "Most tokens in one forward pass. Changes speed and memory, and results only by rounding.",
        least=1,
        scope=Scope.PYTORCH,
    )


@dataclass(frozen=True)
class ParallelOptions:
    """Large models"""

    pipeline_stages: int = free_option(
        1, "Spread the layers of each replica over so many processes.", least=1, below=65, scope=Scope.PYTORCH
    )
    replicated_weight_sharding: bool | None = free_option(
        None,
        "Spread the optimizer's state over the replicas; on IPUs, PHASED weights too.",
        scope=Scope.REPLICAS,
        aliases=("shard_optimizer",),
    )
    recompute: bool = free_option(
        False,
        "Keep only each layer's input, and compute the rest again in the backward pass. PHASED always does.",
        scope=Scope.TRAINING,
    )


@dataclass(frozen=True)
class ReportOptions:
    """Reports"""

    log_level: str = free_option(
        "INFO", "Least severe message to print.", choices=("NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
    )
    log_dir: str = free_option("logs", "Parent of the TensorBoard folder.")
    steps_per_log: int = free_option(1, "Print a line every so many steps.", least=1)
    aggregate_metrics_over_steps: int | None = free_option(
        None, "Steps averaged in a line. Default: those since the last line.", least=1
    )
    disable_progress_bar: bool = free_option(False, "Print plain lines on a terminal too.")
    profile: bool = free_option(
        False, "Print where training's time goes, and write trace.json for Perfetto.", scope=Scope.PYTORCH_TRAINING
    )
    wandb: bool = free_option(False, "Also report to Weights & Biases. WANDB_MODE, WANDB_ENTITY and the like apply.")
    wandb_project: str | None = free_option(None, "Default: WANDB_PROJECT, else briskbert.", scope=Scope.WANDB)
    wandb_param_steps: int = free_option(
        0, "Report each tensor's statistics every so many steps; 0 for never.", least=0, scope=Scope.WANDB_TRAINING
    )
    wandb_save_model: bool = free_option(False, "Upload the final model as an artifact.", scope=Scope.WANDB_TRAINING)
