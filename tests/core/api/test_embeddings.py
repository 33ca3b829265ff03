"""Embeddings, through the official `openai` package."""

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests.support.encoders import MINILM, PROVIDED, make_encoder, reference

SMALL = "text-embedding-3-small"
TEXTS = ["short", "A sentence of a middling length.", "Größe und 猫", "far too long " * 200]


def embed(api, model=SMALL, **options):
    return np.array([one.embedding for one in api.embeddings.create(model=model, input=TEXTS, **options).data])


@pytest.fixture
def api(api, client, encoder):
    client.update_settings(embedding_model=str(encoder))
    # The package's types do not allow the base64 that it asks for, and decodes.
    return api.with_options(_extra_kwargs={"_strict_response_validation": False})


def test_each_text_is_pooled_as_it_would_be_alone(api, encoder):
    model, tokenizer = AutoModel.from_pretrained(encoder), AutoTokenizer.from_pretrained(encoder)
    with torch.no_grad():
        alone = [model(torch.tensor([tokenizer.encode(text)[:40]])).last_hidden_state[0].mean(0) for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack(alone)).numpy()
    assert embed(api) == pytest.approx(expected, abs=1e-5)
    assert embed(api, encoding_format="float") == pytest.approx(expected, abs=1e-5)
    reply = api.embeddings.create(model=SMALL, input=TEXTS)
    assert reply.greenroom == {"truncated": [3]}
    assert reply.usage.prompt_tokens == sum(min(len(text.encode()), 40) for text in TEXTS)


def test_other_dimensions_keep_the_length_and_more_keep_the_distances(api):
    own, fewer, more = embed(api), embed(api, dimensions=8), embed(api, dimensions=1536)
    assert fewer == pytest.approx(own[:, :8] / np.linalg.norm(own[:, :8], axis=1, keepdims=True), abs=1e-5)
    assert more.shape == (4, 1536) and more @ more.T == pytest.approx(own @ own.T, abs=1e-5)


def test_it_is_loaded_listed_and_evicted_like_a_base(client, api, encoder, tiny_base):
    before = embed(api)
    (loaded,) = client.status().bases
    weights = (encoder / "model.safetensors").stat().st_size
    assert (loaded.model, loaded.bytes) == (str(encoder), pytest.approx(weights, rel=0.1))
    assert client.unload_base(loaded.id).freed_bytes == loaded.bytes and not client.status().bases
    assert (embed(api) == before).all()
    client.update_settings(max_loaded_bases=1)
    client.add_archetype("a", base=tiny_base, quantization="none")
    client.chat("a", "hi", max_tokens=1)
    assert [base.model for base in client.status().bases] == [str(tiny_base)]


def test_only_the_setting_or_a_downloaded_model_answers(client, api, encoder, tiny_base):
    for model in ("nobody/not-downloaded", "", f"{encoder}/"):
        with pytest.raises(openai.NotFoundError) as refusal:
            embed(api, model)
        assert refusal.value.code == "model_not_found"
    for texts, cause in (([[1, 2]], "check_embedding_ctx_length"), ([""], "empty text"), ([], "at least 1")):
        with pytest.raises(openai.BadRequestError, match=cause):
            api.embeddings.create(model=SMALL, input=texts)
    client.update_settings(embedding_model=str(tiny_base))
    with pytest.raises(openai.BadRequestError, match="no modules.json"):
        embed(api)


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.skipif(not PROVIDED.is_dir(), reason="needs sentence-transformers")
def test_they_are_those_of_sentence_transformers(client, api, tmp_path):
    every = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
    models = [
        make_encoder(tmp_path / "every", every, normalize=False),
        make_encoder(tmp_path / "dense", dense=True, prompt="query: "),
        make_encoder(tmp_path / "prompted", prompt="query: ", include_prompt=False),
    ]
    client.download(MINILM)
    ours = [embed(api, MINILM)]
    for model in models:
        client.update_settings(embedding_model=str(model))
        ours.append(embed(api))
    gaps = [np.abs(got - wanted).max() for got, wanted in zip(ours, reference([MINILM, *models], TEXTS), strict=True)]
    print(gaps)
    assert max(gaps) < 1e-4
