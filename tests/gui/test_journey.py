"""A new user's first hour, from an empty home to the window's second opening."""

import subprocess
import sys

from greenroom.core.client import launch
from greenroom.core.common.home import Home
from greenroom.gui.pages.welcome import STARTER_MODEL
from tests.gui.user import plotted


def run_script(path):
    done = subprocess.run([sys.executable, "-X", "utf8", path], capture_output=True, check=True)
    return done.stdout.decode().splitlines()


def test_a_new_user_chats_trains_compares_deploys_scripts_rolls_back_and_returns(
    home, open_window, qapp, tiny_base, data_file, tmp_path
):
    user = open_window()
    user.click("Add the archetypes and chat")
    user.sees("Chat with assistant")
    client, chat = user.bridge.link.value.client, user.window.page("Chat")
    assert {archetype.base for archetype in client.archetypes()} == {STARTER_MODEL}
    # From here the tiny model stands in for the starter, which would have to be downloaded.
    for archetype in client.archetypes():
        client.edit_archetype(archetype.name, base=tiny_base, quantization="none")
    client.update_settings(max_tokens=6, temperature=0)
    user.click("What can you help me with?")
    user.sees("tokens/s")

    # The sample is three clicks from training. It is given steps enough to be talked to meanwhile.
    training = user.go("Training")
    user.click("Use the sample")
    user.type("Steps", "100000")
    user.wait(lambda: training.form.figures.labels["Steps"].text() == "100,000")
    user.click("Start training")
    user.wait(lambda: plotted(training, "Loss").get("Training"))
    user.click("Chat with it")
    assert chat.target == "support-triage@training"
    user.type("Message", "Hello", enter=True)
    user.sees("run 1 · step")
    user.choose("Run", "Show run 1")
    user.click("Cancel run")
    user.click("Cancel the run")
    user.button("Run again")

    # Their own file makes a first version, which goes live, and a second, which waits.
    user.drop(data_file)
    user.sees("12 usable")
    user.click("Train on this")
    user.pick("Archetype", "json-extractor")
    user.type("Learning rate", "0.01")
    user.type("Steps", "3")
    user.wait(lambda: training.form.figures.labels["Steps"].text() == "3")
    user.wait(user.button("Start training").isEnabled)
    user.press("Ctrl+Return")
    user.sees("This run made v1.0.0, and it is live")
    user.menu("More actions", "Change and run again…")
    user.type("Steps", "12")
    user.wait(lambda: training.form.figures.labels["Steps"].text() == "12")
    user.click("Start training")
    user.sees("This run made v1.0.1")
    user.sees(", while v1.0.0 stays live")

    user.click("Chat with it")
    user.click("Compare")
    assert chat.target_picker.targets == ["json-extractor@v1.0.1", "json-extractor"]
    user.type("Message", "Hello", enter=True)
    user.sees("Continues from reply 1")
    says = {v: f"{client.chat(f'json-extractor@{v}', 'Hello').text}\n".splitlines() for v in ("v1.0.0", "v1.0.1")}
    assert says["v1.0.0"] != says["v1.0.1"]

    user.press("Ctrl+5")
    user.click("Versions")
    user.sees("json-extractor@v1.0.1")
    user.click("Deploy…")
    user.click("Deploy")
    user.sees("json-extractor@v1.0.1 is live")
    user.click("Call it from a script")
    user.click("Copy snippet")
    script = tmp_path / "call.py"
    script.write_text(qapp.clipboard().text(), encoding="utf-8")
    assert run_script(script) == says["v1.0.1"]

    user.press("Ctrl+7")
    user.click("Roll back to v1.0.0")
    user.sees("json-extractor@v1.0.0 is live")
    # The script's call would keep the engine for some minutes more.
    user.choose("Engine", "Stop the engine…")
    user.click("Stop it")
    user.sees("The engine was stopped.")
    user.press("Ctrl+Q")
    user.wait(lambda: not user.window.isVisible() and not launch.is_running(Home.find()))

    user = open_window()
    user.wait(lambda: user.window.current == "Releases")
    assert [run.status for run in user.store.runs.value] == ["completed", "completed", "cancelled"]
    user.wait(lambda: len(user.store.conversations.value) == 3)
    user.go("Releases")
    user.pick("Archetype", "json-extractor")
    user.sees("v1.0.0 is live")
    # The same script, since the address and the key last.
    assert run_script(script) == says["v1.0.0"]
