import pytest

from tests.support.models import SMOLLM


@pytest.mark.real_model
@pytest.mark.slow
def test_the_bundled_sample_teaches_the_real_model_while_another_archetype_chats(client):
    (pack,) = (pack for pack in client.packs() if pack.name == "everyday")
    client.add_archetypes([{**persona.model_dump(), "base": SMOLLM} for persona in pack.archetypes])
    sample = client.add_sample_dataset()
    run = client.train("support-triage", sample, max_steps=12, per_device_train_batch_size=4)
    assert client.chat("assistant", "Hello", max_tokens=4).text
    assert client.wait_for_run(run.run).status == "completed"
    assert len(client.status().bases) == 1
    metrics = client.run(run.run).metrics
    assert metrics[-1].eval_loss < metrics[0].loss / 2
    reply = client.chat("support-triage", "My parcel is late.", temperature=0)
    assert reply.text in {"billing", "shipping", "account", "bug", "returns"}
