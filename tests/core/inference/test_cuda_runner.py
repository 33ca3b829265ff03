"""The CUDA runner: interpreted on an emulated GPU, and on a real one if there is one."""

import random
import threading

import pytest
import torch
from peft import PeftModel

from tests.support.triton import DEVICE

# isort: split
from greenroom.core.common.errors import CancelledError
from greenroom.core.common.operation import OperationContext
from greenroom.core.inference import cuda_graphs, failed_trials
from greenroom.core.inference.engine import EngineCore
from greenroom.core.inference.logits_processor import LogitsProcessor
from greenroom.core.inference.runners import cuda, select
from greenroom.core.inference.scheduler import Scheduler, StepLimits
from greenroom.core.inference.sequence import Sequence
from greenroom.core.kernels import reference
from greenroom.core.kernels.triton import attention, matmul
from greenroom.core.models import runtime
from greenroom.core.models.sharing import share_weights
from greenroom.core.schema.names import Target
from tests.support.decoding import add_cast, dequantized, divergence, gap, generate, prompt
from tests.support.emulated_gpu import EmulatedGPU, noting_reads
from tests.support.families import FAMILIES, family_adapter, make_family
from tests.support.models import make_adapter, make_base

# Rows of padding hold whatever was in memory.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ALL_ATTENTION = [name for name in FAMILIES if not name.startswith(("qwen3.5", "qwen3.6"))]


@pytest.fixture
def emulated(monkeypatch, no_kernels):
    """The interpreter takes milliseconds for each program of a launch, so there are few buckets and splits."""
    if DEVICE.type == "cuda":
        pytest.skip("the kernels are interpreted only where there is no GPU")
    monkeypatch.setattr(attention, "_MAX_SPLITS", 2)
    monkeypatch.setattr(runtime, "why_no_triton", lambda: None)
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (2, 6))


def weights_and_adapters(driver, names):
    residents = []
    for name in names:
        with driver.busy(name) as (resident, _):
            residents.append(resident)
    return residents[0].stage.weights, [resident.adapter for resident in residents]


def make_core(runner, rows):
    def fail(error):
        raise error

    return EngineCore(runner, Scheduler(runner.trial_pools(), runner.limits, lambda: rows), fail)


@pytest.mark.parametrize(
    ("family", "quantization", "options"),
    [
        pytest.param("llama", "none", {"attention_bias": True, "mlp_bias": True}, marks=pytest.mark.slow),
        pytest.param("qwen2", "8bit", {"tie_word_embeddings": True}, marks=pytest.mark.slow),
        ("qwen3", "4bit", {"head_dim": 32}),
    ],
)
def test_interpreted_it_gives_pefts_logits(driver, float32, emulated, tmp_path, family, quantization, options):
    base = make_base(tmp_path / "base", family, **options)
    kinds = [{"r": 20}, {"r": 3, "target_modules": ["k_proj", "down_proj", *["lm_head"] * (family != "qwen2")]}]
    folders = [*(make_adapter(base, tmp_path / str(n), n, **kind) for n, kind in enumerate(kinds)), None]
    names = [driver.add(f"a{n}", base, folder, quantization=quantization).name for n, folder in enumerate(folders)]
    runner = check_logits(driver, cuda.CUDARunner, names, folders)
    assert runner.device.replays == 5 and bool(runner.products.ours) == (quantization != "none")


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("qwen3.6-moe", "4bit"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("qwen3.5", "8bit"), ("gpt-oss", "none"), *((name, "4bit") for name in ALL_ATTENTION)]
        ),
    ],
)
def test_interpreted_todays_families_replay_with_pefts_logits(
    driver, float32, emulated, tmp_path, monkeypatch, family, quantization
):
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (3,))
    two_layers = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    base = make_family(tmp_path / "base", family, **({} if family in ALL_ATTENTION else two_layers))
    folders = [*(family_adapter(base, tmp_path / str(rank), rank, rank) for rank in (20, 3)), None]
    names = [driver.add(f"a{n}", base, folder, quantization=quantization).name for n, folder in enumerate(folders)]
    runner = check_logits(driver, select._cuda_runner, names, folders, timed=False)
    assert runner.device.replays == 3 and runner.device.captures == 1


def check_logits(driver, make_runner, names, folders, timed=True):
    (weights, adapters), rows = weights_and_adapters(driver, names), {}
    # A prompt in several chunks and tiles; a reply that crosses into a new block; a short prompt that joins later.
    lengths = [(45, 3), (14, 5), (3, 2)]
    sequences = [Sequence(prompt(n, size), size + steps, adapters[n]) for n, (size, steps) in enumerate(lengths)]
    with torch.inference_mode():
        runner = make_runner(weights, EmulatedGPU())
        if not timed:
            runner.products.choose = lambda *_: None
        runner.warm_up(OperationContext())
        runner.limits, sample = StepLimits(54, 54), runner.sampler.sample

        def spy(logits, sampled):
            for sequence, row in zip(sampled, logits, strict=True):
                rows.setdefault(sequence, []).append(row.clone())
            return sample(logits, sampled)

        runner.sampler.sample, core = spy, make_core(runner, 8)
        for arrivals in (sequences[:2], [], sequences[2:], [], [], [], []):
            for sequence in arrivals:
                core.scheduler.add(sequence)
            core.step()
    assert [sequence.finish for sequence in sequences] == ["length"] * 3
    for sequence, folder in zip(sequences, folders, strict=True):
        model = PeftModel.from_pretrained(dequantized(weights), folder) if folder else dequantized(weights)
        with torch.no_grad():
            expected = model(input_ids=torch.tensor([sequence.tokens[:-1]])).logits[0, -len(rows[sequence]) :]
        assert (torch.stack(rows[sequence]) - expected).abs().max() < 1e-4
        assert sequence.tokens[-len(expected) :] == expected.argmax(dim=-1).tolist()
    return runner


def test_with_32_clients_coming_and_going_steps_replay_and_read_the_device_once(
    driver, twelve, no_kernels, monkeypatch
):
    """The scheduler, the buckets, the staging and the sampler are real. The layers are left out, for speed."""
    (weights, adapters), device = weights_and_adapters(driver, add_cast(driver, twelve)), EmulatedGPU()
    numbers, batches, other_reads = random.Random(0), [], []
    with torch.inference_mode():
        runner = cuda.CUDARunner(weights, device)
        runner.model.forward = lambda input_ids, *_: weights.model.model.embed_tokens.weight.index_select(0, input_ids)
        runner.sampler._kernel = lambda logits, _: torch.stack([logits.argmax(dim=-1), 0 * logits[:, 0]], dim=1).float()
        runner.warm_up(OperationContext())
        core, forward, device.reads = make_core(runner, 256), runner.forward, 0

        def spy(batch, previous):
            before, logits = device.replays, forward(batch, previous)
            batches.append((batch.num_decodes == len(batch.sequences), device.replays > before, bool(batch.sampled)))
            return logits

        def arrive():
            tokens = [numbers.randrange(256) for _ in range(numbers.randint(5, 400))]
            processor = LogitsProcessor({1: -5.0}, 0.1, top_logprobs=2) if numbers.random() < 0.3 else None
            options = {
                "temperature": numbers.choice([0, 0.7]),
                "top_k": numbers.choice([0, 40]),
                "processor": processor,
            }
            sequence = Sequence(
                tokens, len(tokens) + numbers.randint(1, 200), numbers.choice([*adapters, None]), **options
            )
            core.scheduler.add(sequence)
            return sequence

        runner.forward, clients, capacities = spy, [arrive() for _ in range(32)], set()
        with noting_reads(monkeypatch, other_reads):
            for _ in range(600):
                core.step()
                clients = [arrive() if sequence.finish else sequence for sequence in clients]
                capacities.add(core.scheduler.kv.pools[0].blocks.capacity)
    decode_only = [replayed for is_decode_only, replayed, _ in batches if is_decode_only]
    assert len(decode_only) > 300 and all(decode_only)
    assert sum(replayed for _, replayed, _ in batches) > 0.95 * len(batches)
    assert device.captures == len(cuda_graphs.BUCKETS) and 1 < len(capacities) < 5
    assert (device.reads, other_reads) == (sum(samples for *_, samples in batches), [])


@pytest.fixture
def on_emulated_gpu(driver, emulated, monkeypatch):
    """Loads choose their runner as they would on a GPU."""
    monkeypatch.setattr(select, "open_device", EmulatedGPU)
    driver.set(dtype="float16")


def notes(driver):
    return " ".join(driver.engine.monitor.status().bases[0].notes)


def reload(driver, name, task=None):
    driver.engine.model_manager.unload(None)
    return driver.chat(name, max_tokens=2, task=task)


@pytest.mark.slow
def test_it_is_the_default_on_a_gpu_and_shows_its_progress(driver, twelve, on_emulated_gpu):
    (name,), news = add_cast(driver, twelve[:1]), []
    reply = reload(driver, name, OperationContext(news.append))
    assert "in one batch on the CUDA runner" in notes(driver) and not driver.activity("warning")
    progress = [(each.message, each.done, each.total) for each in news if hasattr(each, "message")]
    assert {("Compiling GPU kernels", 1, 2), ("Recording CUDA graphs", 1, 2)} <= set(progress)
    driver.set(tuned_path=False)
    assert reload(driver, name).text == reply.text


@pytest.mark.slow
def test_it_is_the_default_for_a_hybrid_mixture_too_and_its_graphs_pass_the_check(
    driver, family_base, on_emulated_gpu, monkeypatch
):
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (3,))
    driver.add("a", family_base("qwen3.6-moe"))
    text = driver.chat("a", max_tokens=4).reasoning
    assert "in one batch on the CUDA runner" in notes(driver) and not driver.activity("warning")
    driver.set(tuned_path=False)
    driver.engine.model_manager.unload(None)
    assert driver.chat("a", max_tokens=4).reasoning == text != ""


@pytest.mark.slow
def test_it_does_without_a_quantized_product_that_fails(driver, on_emulated_gpu, monkeypatch, caplog):
    monkeypatch.setattr(matmul, "quantized_matmul", raising(RuntimeError("out of resource: shared memory")))
    driver.add("a", quantization="4bit")
    assert driver.chat("a", max_tokens=1).tokens and "in one batch on the CUDA runner" in notes(driver)
    assert "The quantized product failed" in caplog.text


class Death(BaseException):
    """Stands for a fault that kills the process, which would run no `finally`."""


def raising(error):
    def make(*_):
        raise error

    return make


def wrong_numbers(weights, device):
    runner = select.TorchRunner(weights, device)
    runner._lora.add = lambda *_: None
    return runner


def wrong_once_recorded(weights, device):
    runner = select.TorchRunner(weights, device)
    runner.warm_up = lambda _: setattr(runner._model, "scale", 0.0) or True
    return runner


def wrong_sampler(weights, device):
    runner = select.TorchRunner(weights, device)
    runner.sampler._kernel = lambda logits, _: reference.greedy(-logits)
    return runner


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            raising(RuntimeError("PTX JIT compilation failed\nat line 7")),
            "its trial failed (PTX JIT compilation failed)",
        ),
        (wrong_numbers, "its logits were off by"),
        (wrong_once_recorded, "its logits were off by"),
        (wrong_sampler, "its sampler drew wrongly"),
    ],
)
def test_a_failed_trial_leaves_the_torch_runner_and_is_not_repeated_until_doctor(
    driver, twelve, seen, on_emulated_gpu, monkeypatch, make, reason
):
    trials = []
    monkeypatch.setattr(select, "_cuda_runner", lambda *given: trials.append(1) or make(*given))
    (name,) = add_cast(driver, twelve[:1])
    for _ in range(2):
        driver.engine.model_manager.unload(None)
        (sequence,) = generate(driver, [name])
        assert f"does not use the CUDA runner, as {reason}" in notes(driver) and "batch on the torch runner" in notes(
            driver
        )
        assert gap(driver.base, twelve[0], sequence, seen[0]) < 0.05
    assert len(trials) == 1 and [reason in warning for warning in driver.activity("warning")] == [True, True]
    driver.doctor()
    reload(driver, name)
    assert len(trials) == 2


def test_a_trial_that_the_engine_did_not_survive_is_not_repeated(driver, on_emulated_gpu, monkeypatch):
    left = {}

    def die(*_):
        left.update({path: path.read_bytes() for path in failed_trials._folder().glob("*.txt")})
        raise Death

    monkeypatch.setattr(select, "_cuda_runner", die)
    driver.add("a")
    with pytest.raises(Death):
        driver.load("a")
    for path, content in left.items():
        path.write_bytes(content)
    assert reload(driver, "a").tokens and "as the engine died during its trial" in notes(driver)


def test_a_fault_that_spoils_cuda_is_recorded_before_the_engine_restarts(driver, on_emulated_gpu, monkeypatch):
    monkeypatch.setattr(select, "_cuda_runner", raising(RuntimeError("CUDA error: an illegal memory access")))
    driver.add("a")
    with pytest.raises(RuntimeError, match="illegal memory access"):
        driver.load("a")
    assert reload(driver, "a").tokens and "its trial failed (CUDA error: an illegal" in notes(driver)


def test_what_is_no_fault_of_the_runner_is_not_held_against_it(driver, on_emulated_gpu, monkeypatch):
    driver.add("a")
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "why_no_triton", lambda: "there is no C compiler")
        assert reload(driver, "a").tokens and "as there is no C compiler" in driver.activity("warning")[0]
    monkeypatch.setattr(select, "_cuda_runner", raising(torch.OutOfMemoryError("CUDA out of memory")))
    assert reload(driver, "a").tokens and "no memory for its trial" in notes(driver)
    monkeypatch.setattr(select, "_cuda_runner", raising(CancelledError("Cancelled.")))
    with pytest.raises(CancelledError):
        reload(driver, "a")
    monkeypatch.setattr(select, "_cuda_runner", select.TorchRunner)
    assert driver.chat("a").tokens and "in one batch on the CUDA runner" in notes(driver)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("family", "quantization"), [("llama", "none"), ("qwen2", "8bit"), ("qwen3", "4bit")])
def test_on_a_gpu_it_is_as_near_the_exact_logits_as_the_plain_path(driver, tmp_path, seen, family, quantization, dtype):
    driver.set(device="auto", dtype=dtype)
    base = make_base(tmp_path / "base", family, hidden_size=256, intermediate_size=704, initializer_range=0.05)
    folders = [make_adapter(base, tmp_path / str(rank), rank, r=rank) for rank in (4, 16, 40)]
    names = [driver.add(f"a{n}", base, folder, quantization=quantization).name for n, folder in enumerate(folders)]
    sequences = generate(driver, names, [prompt(0, 900), prompt(1, 1), prompt(2, 33)], [20, 70, 40])
    assert "in one batch on the CUDA runner" in notes(driver)
    weights, _ = weights_and_adapters(driver, names)
    for sequence, folder in zip(sequences, folders, strict=True):
        found, tokens = torch.stack(seen[0][sequence]), torch.tensor([sequence.tokens[:-1]], device=weights.device)
        with torch.no_grad():
            models = (
                PeftModel.from_pretrained(tree, folder) for tree in (dequantized(weights), share_weights(weights.model))
            )
            exact, plain = (model(input_ids=tokens).logits[0, -len(found) :].cpu() for model in models)
        assert divergence(exact, found) <= 2 * divergence(exact, plain)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "8bit", "4bit"])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu_todays_families_replay_from_graphs(driver, family_base, tmp_path, seen, family, quantization):
    driver.set(device="auto", dtype="bfloat16")
    folder = family_adapter(base := family_base(family), tmp_path / "adapter")
    names = [driver.add(name, base, own, quantization=quantization).name for name, own in (("a", folder), ("b", None))]
    sequence, _ = generate(driver, names, [prompt(0, 900), prompt(1, 1)], [70, 40])
    assert "in one batch on the CUDA runner" in notes(driver)
    (weights, _), found = weights_and_adapters(driver, names), torch.stack(seen[0][sequence])
    with torch.no_grad():
        tokens = torch.tensor([sequence.tokens[:-1]], device=weights.device)
        exact = PeftModel.from_pretrained(dequantized(weights), folder)(input_ids=tokens).logits[0, -len(found) :].cpu()
    # The median, as rounding sends a few tokens to other experts.
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.1


@pytest.mark.gpu
def test_on_a_gpu_graphs_are_recorded_and_replayed_beside_a_run_without_changing_it(driver, rows_csv, tmp_path):
    driver.set(device="auto")
    driver.add("learner")
    driver.add("other", make_base(tmp_path / "other"))
    alone, stop, texts = driver.train("learner", rows_csv, max_steps=30), threading.Event(), []
    driver.add("second-learner")

    def load_and_chat():
        while not stop.is_set():
            driver.engine.model_manager.unload(Target("other"))
            texts.append(driver.chat("other").text)

    thread = threading.Thread(target=load_and_chat)
    thread.start()
    try:
        beside = driver.train("second-learner", rows_csv, max_steps=30)
    finally:
        stop.set()
        thread.join()
    assert len(set(texts)) == 1 and not driver.activity("warning")
    assert beside.loss == pytest.approx(alone.loss, rel=0.02)
