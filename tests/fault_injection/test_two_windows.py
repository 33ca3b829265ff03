"""Two windows on one home."""

import psutil

from greenroom.core.client import Client
from tests.fault_injection.faults import RECIPE
from tests.gui.user import plotted
from tests.support.runs import ROWS, jsonl


def engine_of(user):
    return user.wait(lambda: user.bridge.link.value.client).info().pid


def test_they_share_one_engine_through_a_crash_and_it_stays_until_both_have_closed(home, open_window):
    first, second = users = open_window(connected=False), open_window(connected=False)
    (pid,) = set(map(engine_of, users))
    links = [user.bridge.link.value.client for user in users]
    psutil.Process(pid).kill()
    first.wait(lambda: all(user.bridge.link.value.client not in (None, *links) for user in users))
    (again,) = set(map(engine_of, users))
    engine = psutil.Process(again)

    first.window.close()
    with Client.connect(start=False, transient=True) as other:
        other.new_conversation("After the first has gone")
    second.wait(lambda: second.store.conversations.value)
    assert engine_of(second) == again != pid
    second.window.close()
    second.wait(lambda: not engine.is_running())


def test_what_is_done_in_one_shows_in_the_other(client, tiny_base, open_window, tmp_path):
    client.add_archetype("ada", base=tiny_base, quantization="none")
    client.update_settings(max_tokens=3)
    first, second = users = open_window(), open_window()
    chats = [user.go("Chat") for user in users]
    first.type("Message", "From the first", enter=True)
    second.wait(lambda: chats[1].sidebar_list.rows)
    second.select(chats[1].sidebar_list, 0)
    second.sees("From the first")
    first.wait(lambda: not chats[0].session.pending)
    # Both speak in it at once.
    first.type("Message", "One", enter=True)
    second.type("Message", "Two", enter=True)
    for user, chat in zip(users, chats, strict=True):
        user.wait(lambda chat=chat: len(chat.session.turns) == 6)
        assert {turn.content for turn in chat.session.turns[::2]} == {"From the first", "One", "Two"}

    run = client.train("ada", jsonl(tmp_path / "rows.jsonl", ROWS["sft"]), **RECIPE).run
    for user in users:
        user.window.go("Training", run)
    client.wait_for_run(run)
    losses = [metric.loss for metric in client.run(run).metrics]
    for user in users:
        user.wait(lambda user=user: plotted(user.window.page("Training"), "Loss").get("Training") == losses)
        user.window.go("Releases", ("ada", "Versions"))
    second.button("Roll back to base")
    first.click("Roll back to base")
    second.sees("The base is live")

    for user in users:
        user.go("Settings")
        user.tab("Replies")
    first.type("Reply length (tokens)", "7", enter=True)
    second.type("Temperature", "0.2", enter=True)
    first.wait(lambda: first.named("Temperature").text() == "0.2")
    second.wait(lambda: second.named("Reply length (tokens)").text() == "7")
