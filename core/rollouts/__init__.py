"""Sampling and scoring for GRPO, traces and benchmarks: episodes, environments, rewards, the judge and the explorer."""
