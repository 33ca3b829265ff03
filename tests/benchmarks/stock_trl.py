"""The peer of the training benchmark: TRL as it comes, in a process of its own. It imports nothing of Greenroom's."""

import json
import os
import resource
import sys
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback


class Clock(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.steps.append(
                {"time": time.time(), "loss": logs["loss"], "length": logs.get("completions/mean_length")}
            )


def shortness(completion_ids, **_):
    return [1 - len(ids) / 48 for ids in completion_ids]


def train(job, scratch):
    dtype, method, gpu = getattr(torch, job["dtype"]), job["method"], torch.cuda.is_available()
    # As in Greenroom: with it, every new length costs either side a new plan.
    torch.backends.cuda.enable_cudnn_sdp(False)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=gpu
    )
    quantized = {"quantization_config": nf4} if job["quantization"] == "4bit" else {}
    model = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=dtype, device_map="cuda" if gpu else "cpu", **quantized
    )
    for layer in model.modules():
        # Or GRPO's first rollout would repack the weights, and no gradient would pass them.
        layer.support_avx512bf16_for_cpu = False
    config = getattr(trl, f"{method.upper()}Config")(
        output_dir=scratch,
        **job["keys"],
        **({"shuffle_dataset": False} if method == "grpo" else {"train_sampling_strategy": "sequential"}),
        activation_checkpointing=job["checkpointing"],
        gradient_checkpointing=job["checkpointing"],
        # Its own default rounds every batch up to 128 tokens, which is slower.
        pad_to_multiple_of=None,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=not gpu,
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock = Clock()
    trainer = getattr(trl, f"{method.upper()}Trainer")(
        model=model,
        args=config,
        train_dataset=Dataset.from_list(job["rows"]),
        processing_class=AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[clock],
        **({"reward_funcs": shortness} if method == "grpo" else {}),
    )
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(getattr(torch, job["adapter_dtype"]))
    trainer.train()
    assert trainer.model.is_activation_checkpointing == job["checkpointing"]
    peak = torch.cuda.max_memory_allocated() if gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"steps": clock.steps, "peak": peak}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("\n" + json.dumps(train(json.load(sys.stdin), folder)))
