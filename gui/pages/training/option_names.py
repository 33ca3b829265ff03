"""The sections of the form's options, and each recipe key's name in words."""

from greenroom.core.schema.budget import BudgetKeys
from greenroom.core.schema.exploration import ExplorationKeys
from greenroom.core.schema.launching import LaunchKeys

_NAMED = {
    "The method": {
        "beta": "Beta",
        "max_pairs": "Most pairs",
        "num_generations": "Completions of each prompt",
        "max_completion_length": "Longest completion",
        "temperature": "Temperature",
    },
    "Data": {
        "validation_split": "Share held out",
        "refit": "Learn the held-out rows last",
        "augment": "Vary the texts",
        "max_length": "Longest row",
        "truncation": "Cut long rows",
        "min_reward": "Least reward",
        "template": "Chat template",
        "drop_duplicates": "Drop duplicates",
        "seed": "Seed",
    },
    "Adapter": {
        "lora_r": "Rank",
        "lora_alpha": "Alpha",
        "lora_dropout": "Dropout",
        "lora_target_modules": "Layers",
    },
    "Optimizer": {
        "per_device_train_batch_size": "Micro-batch size",
        "gradient_accumulation_steps": "Micro-batches in a step",
        "lr_scheduler_type": "Schedule",
        "warmup_steps": "Warm-up steps",
        "weight_decay": "Weight decay",
        "max_grad_norm": "Gradient clipping",
        "optim": "Optimizer",
    },
    "Evaluation and checkpoints": {
        "eval_steps": "Evaluate every",
        "early_stopping_patience": "Stop early after",
        "load_best_model_at_end": "Keep the best step",
        "num_samples": "Samples to read",
        "sample_steps": "Sample every",
        "save_steps": "Checkpoint every",
        "save_total_limit": "Checkpoints kept",
    },
    "Speed and memory": {"gradient_checkpointing": "Gradient checkpointing", "fast_path": "Fast path"},
}
_SPELT = {
    "vllm": "vLLM",
    "url": "URL",
    "gpus": "GPUs",
    "cpus": "CPUs",
    "nccl": "NCCL",
    "num": "number of",
    "max": "most",
}


def _in_words(key: str) -> str:
    words = " ".join(_SPELT.get(word, word) for word in key.split("_"))
    return words if words.startswith("vLLM") else words[0].upper() + words[1:]


SECTIONS: dict[str, dict[str, str]] = _NAMED | {
    title: {key: _in_words(key) for key in keys.model_fields}
    for title, keys in (
        ("Where it trains", LaunchKeys),
        ("Explorer and trainer", ExplorationKeys),
        ("Caps", BudgetKeys),
    )
}
