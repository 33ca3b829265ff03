"""FlashAttention's two operators for the processor, in plain torch. They are as strict as the real ones."""

import itertools

import torch

read_values = torch.Tensor.tolist
"""Taken now, so that a test which counts reads does not count the kernel's own."""
_LIBRARY = torch.library.Library("aten", "IMPL")


def _sequences(query, key, value, cu_q, cu_k, max_q, max_k):
    assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.is_contiguous() and cu_k.is_contiguous()
    assert query.dtype == key.dtype == value.dtype and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    bounds = (itertools.starmap(slice, itertools.pairwise(read_values(each))) for each in (cu_q, cu_k))
    for queries, keys in zip(*bounds, strict=True):
        assert 0 <= queries.stop - queries.start <= max_q and 0 <= keys.stop - keys.start <= max_k
        if queries.stop > queries.start:
            groups = query.shape[1] // key.shape[1]
            parts = query[queries], *(each[keys].repeat_interleave(groups, dim=1) for each in (key, value))
            yield queries, keys, *(part.transpose(0, 1).float() for part in parts)


def _scores(query, key, scale):
    hidden = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).triu(key.shape[1] - query.shape[1] + 1)
    return (query @ key.mT * scale).masked_fill(hidden, -torch.inf)


def _forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale):
    assert is_causal and not (dropout or debug)
    # The real one leaves what no sequence covers as it was in memory.
    output, logsumexp = query.new_full(query.shape, torch.nan), torch.full(query.shape[1::-1], torch.nan)
    for queries, _, q, k, v in _sequences(query, key, value, cu_q, cu_k, max_q, max_k):
        scores = _scores(q, k, scale)
        output[queries], logsumexp[:, queries] = (scores.softmax(dim=-1) @ v).transpose(0, 1), scores.logsumexp(dim=-1)
    return output, logsumexp, torch.zeros(2, dtype=torch.int64), torch.zeros(()), torch.zeros(0)


def _backward(gradient, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, is_causal, *_, scale):
    assert is_causal and not dropout and gradient.dtype == query.dtype and gradient.stride(-1) == 1
    grad_query, grad_key, grad_value = (each.new_full(each.shape, torch.nan) for each in (query, key, value))
    for queries, keys, q, k, v in _sequences(query, key, value, cu_q, cu_k, max_q, max_k):
        weights = (_scores(q, k, scale) - logsumexp[:, queries, None]).exp()
        own, result = (each[queries].transpose(0, 1).float() for each in (gradient, output))
        grad_scores = weights * (own @ v.mT - (own * result).sum(dim=-1, keepdim=True)) * scale
        grad_query[queries] = (grad_scores @ k).transpose(0, 1)
        for target, heads in ((grad_key, grad_scores.mT @ q), (grad_value, weights.mT @ own)):
            target[keys] = heads.unflatten(0, (key.shape[1], -1)).sum(dim=1).transpose(0, 1)
    return grad_query, grad_key, grad_value


_LIBRARY.impl("_flash_attention_forward", _forward, "CPU")
_LIBRARY.impl("_flash_attention_backward", _backward, "CPU")
