"""The Modelfile. What needs Ollama itself runs where `ollama` is on PATH."""

import contextlib
import os
import shutil
import socket
import subprocess

import httpx
import pytest

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.data.templates import plain_template
from greenroom.core.models.export.modelfile import TemplateProbe, modelfile
from tests.support.engines import eventually
from tests.support.exports import export
from tests.support.models import make_adapter, make_base, make_tokenizer, template

FAMILIES = ("smollm2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "gemma3", "llama3_2")
PROMPTS = ("", 'Say "hi"\nto {{ .Prompt }}, "Ada"', 'Quote """\nPARAMETER stop x\nwith\u00a0care \\n 🙂')
TURNS = ("One?", "Two.", "Three?")


def prompter(text):
    return TemplateProbe(make_tokenizer(bos="<|endoftext|>"), text)


@pytest.mark.parametrize("text", [plain_template(), *map(template, FAMILIES)], ids=["plain", *FAMILIES])
def test_the_frame_renders_what_the_template_does(text):
    for system in PROMPTS:
        assert prompter(text).parts().render(system, TURNS) == prompter(text).render(system, TURNS)


def test_a_template_that_go_could_not_follow_is_refused():
    numbered = "{% for message in messages %}{{ loop.index }}. {{ message.content }}\n{% endfor %}"
    with pytest.raises(InvalidInputError, match="cannot be rewritten for Ollama"):
        prompter(numbered).parts()


def test_a_system_prompt_cannot_end_its_own_quotation():
    frame = prompter(template("smollm2")).parts()
    plain, awkward = (modelfile(".", frame, system, ["<|im_end|>"], 4096) for system in PROMPTS[1:])
    assert f'SYSTEM """{PROMPTS[1]}"""\n' in plain
    assert awkward.count('"""') == 2 and r"Quote \x22\x22\x22\nPARAMETER stop x\nwith\U000000a0care \\n 🙂" in awkward
    assert [line for line in awkward.splitlines() if line.startswith("PARAMETER")] == [
        'PARAMETER stop "<|im_end|>"',
        "PARAMETER repeat_penalty 1",
        "PARAMETER num_ctx 4096",
    ]


def test_a_model_with_no_gguf_writer_is_left_for_ollama_to_convert(driver, tmp_path):
    base = make_base(tmp_path / "base", "gemma3_text", chat_template="gemma3")
    driver.add("ada", base, make_adapter(base, tmp_path / "lora"))
    out = export(driver, "ada", "ollama", tmp_path)
    assert (out / "Modelfile").read_text().startswith("FROM .\n") and (out / "model.safetensors").exists()
    assert "Ollama must convert it" in (out / "README.md").read_text()


def test_a_greedy_version_is_greedy_in_ollama(driver, rows_csv, tmp_path):
    driver.add("ada")
    driver.train("ada", rows_csv, max_steps=1, num_samples=0)
    assert "PARAMETER temperature 0\n" in (export(driver, "ada", "ollama", tmp_path) / "Modelfile").read_text()


@pytest.fixture
def ollama(tmp_path):
    """A way to create the model `ada` from a folder, and a client."""
    if not (program := shutil.which("ollama")):
        pytest.skip("needs ollama on PATH")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # Nothing of the developer's own, so that their models stay as they are.
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return http.get("/api/version").is_success

    with (
        subprocess.Popen([program, "serve"], env=variables) as server,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        try:
            eventually(is_up)
            yield lambda folder: subprocess.run([program, "create", "ada"], cwd=folder, env=variables, check=True), http
        finally:
            server.terminate()


def test_ollama_renders_our_prompts_and_shows_the_training(ollama, driver, rows_csv, tmp_path):
    create, http = ollama
    driver.add("ada", system_prompt=PROMPTS[1])
    driver.train("ada", rows_csv, max_steps=25, learning_rate=1e-2, per_device_train_batch_size=4)
    out = export(driver, "ada", "ollama", tmp_path)
    create(out)
    body = {"model": "ada", "stream": False, "options": {"temperature": 0, "num_predict": 12, "num_thread": 1}}
    reply = http.post("/api/chat", json=body | {"messages": [{"role": "user", "content": "item 3"}]}).json()
    ours = driver.chat("ada", "item 3")
    assert (reply["message"]["content"], reply["prompt_eval_count"]) == ("ok", ours.prompt_tokens)

    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(TURNS)]
    for family, system in zip(FAMILIES, PROMPTS * 2, strict=True):
        expected = prompter(template(family))
        (out / "Modelfile").write_text(modelfile("./ada-v1.0.0.gguf", expected.parts(), system, [], None))
        create(out)
        for own in ([], [{"role": "system", "content": "Mine."}]):
            reply = http.post("/api/chat", json=body | {"messages": own + messages, "_debug_render_only": True}).json()
            assert reply["_debug_info"]["rendered_template"] == expected.render("Mine." if own else system, TURNS)
