"""Tinker's HTTP protocol on loopback, as its SDK speaks it. It really trains a LoRA, one request at a time."""

import contextlib
import copy
import json
import threading
from http.server import ThreadingHTTPServer

import numpy
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save
from tinker.proto import tinker_public_pb2 as proto
from transformers import AutoModelForCausalLM

from tests.support.hub import StandInHub
from tests.support.request_handler import RequestHandler

KEY = "tml-greenroom-test-secret"
MODEL = "maker/tiny"
ALPHA = 32
_PARTS = {"train_attn": ["q_proj", "k_proj", "v_proj", "o_proj"], "train_mlp": ["gate_proj", "up_proj", "down_proj"]}


class StandInTinker(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, base):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.base = AutoModelForCausalLM.from_pretrained(base).eval()
        self.offers = [
            {"model_name": MODEL, "max_context_length": 512},
            {"model_name": "maker/mute", "trainable": False},
        ]
        self.requests, self.losses, self.endings = [], [], []
        self.trainers, self.samplers, self.saved, self.results = {}, {"base": self.base}, {}, {}
        self.failing = {}
        """Requests whose results are this error, by name."""
        self.stalling = set()
        """Requests that are never done."""
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, method, path, body):
        parts = path.removeprefix("/api/v1/").split("/")
        name = parts[0]
        self.requests.append(name)
        if name == "training_runs":
            saved = f"tinker://{parts[1]}/{parts[3]}/{parts[4]}"
            if method == "DELETE":
                del self.saved[saved]
                return {}
            urls = {file: f"{self.url}/signed/{saved[9:]}/{file}?signature=sealed" for file in self.saved[saved]}
            return {"urls": urls, "expires": "2100-01-01T00:00:00Z"}
        if name == "sessions":
            self.endings.append(body["reason"]["type"])
            return {}
        if name == "retrieve_future":
            return self.results[body["request_id"]]
        if work := getattr(self, f"_{name}", None):
            return self._promise(name, work, body)
        number = len(self.requests)
        return {
            "client": {},
            "create_session": {"session_id": f"session{number}"},
            "session_heartbeat": {"type": "session_heartbeat"},
            "get_server_capabilities": {"supported_models": self.offers},
            "get_info": {"model_id": body.get("model_id"), "model_data": {"model_name": MODEL}},
            "create_sampling_session": {"sampling_session_id": "base"},
            "samplers": {"sampler_id": "base", "base_model": MODEL},
        }[name]

    def _promise(self, name, work, body):
        promise = str(len(self.results))
        try:
            if name in self.failing:
                raise KeyError(self.failing[name])
            self.results[promise] = None if name in self.stalling else work(body)
        except KeyError as error:
            self.results[promise] = {"error": error.args[0], "category": "user"}
        return {"request_id": promise, "sample_sequence_ids": [promise]}

    def _add(self, body, model):
        name = f"{body['session_id']}:train:{body['model_seq_id']}"
        self.trainers[name] = model, torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
        return {"model_id": name}

    def _create_model(self, body):
        lora = body["lora_config"]
        assert body["base_model"] == MODEL and not lora["train_unembed"]
        layers = [layer for part, kinds in _PARTS.items() if lora[part] for layer in kinds]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(lora["seed"])
            config = LoraConfig(r=lora["rank"], lora_alpha=ALPHA, target_modules=layers)
            return self._add(body, get_peft_model(copy.deepcopy(self.base), config))

    def _load_weights(self, body):
        if body["path"] not in self.saved:
            raise KeyError("No such checkpoint")
        model, optimizer = copy.deepcopy(self.saved[body["path"]])
        made = self._add(body, model)
        if body["optimizer"]:
            self.trainers[made["model_id"]][1].load_state_dict(optimizer)
        return made

    def _forward_backward(self, body):
        request, rows, total = proto.ForwardBackwardRequest.FromString(body), [], 0
        model, _ = self.trainers[request.model_id]
        for datum in request.data:
            ids = numpy.frombuffer(b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), "int32")
            given = {
                name: torch.tensor(numpy.frombuffer(one.dense, "int64" if name == "target_tokens" else "float32"))
                for name, one in datum.loss_fn_inputs.items()
            }
            assert all(len(one) == len(ids) for one in given.values())
            logprobs = _logprobs(model, ids.tolist(), given.pop("target_tokens"))
            total = total + _loss(request.loss_fn, logprobs, **{f"given_{k}": v for k, v in given.items()})
            rows.append(logprobs.detach().numpy().tobytes())
        if not request.forward_only:
            self.losses.append(request.loss_fn)
            total.backward()
        offsets = numpy.cumsum([0, *map(len, rows)], dtype="int64").tobytes()
        tensor = proto.BatchedTensor(data=b"".join(rows), offsets=offsets, dtype=proto.DTYPE_FLOAT32)
        record = proto.ArrayRecord(fields={"logprobs": tensor}, num_datums=len(rows))
        return proto.ForwardBackwardOutput(loss_fn_outputs=[record], metrics={"loss:sum": total.item()})

    def _optim_step(self, body):
        (model, optimizer), adam = self.trainers[body["model_id"]], body["adam_params"]
        optimizer.param_groups[0].update(
            lr=adam["learning_rate"],
            betas=(adam["beta1"], adam["beta2"]),
            eps=adam["eps"],
            weight_decay=adam["weight_decay"],
        )
        if adam["grad_clip_norm"]:
            torch.nn.utils.clip_grad_norm_(model.parameters(), adam["grad_clip_norm"])
        optimizer.step()
        optimizer.zero_grad()
        return {}

    def _save(self, body, kind, content):
        assert body["ttl_seconds"] >= 3600
        self.saved[path := f"tinker://{body['model_id']}/{kind}/{body['path']}"] = content
        return {"path": path}

    def _save_weights(self, body):
        model, optimizer = self.trainers[body["model_id"]]
        return self._save(body, "weights", copy.deepcopy((model, optimizer.state_dict())))

    def _save_weights_external(self, body):
        model, _ = self.trainers[body["model_id"]]
        config = {"r": model.peft_config["default"].r, "lora_alpha": ALPHA, "target_modules": "all-linear"}
        weights = save(get_peft_model_state_dict(model, save_embedding_layers=False))
        files = {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": weights}
        return self._save(body, "external_weights", files)

    def _save_weights_for_sampler(self, body):
        self.samplers[name := f"sampler{len(self.samplers)}"] = copy.deepcopy(self.trainers[body["model_id"]][0])
        return {"sampling_session_id": name}

    @torch.no_grad()
    def _asample(self, body):
        model, options = self.samplers[body["sampling_session_id"]], body["sampling_params"]
        prompt = [token for chunk in body["prompt"]["chunks"] for token in chunk["tokens"]]
        generator, stops = torch.Generator().manual_seed(options.get("seed", 0)), options.get("stop", [])
        tokens, logprobs, heat = [], [], options["temperature"]
        while len(tokens) < options["max_tokens"] and not (tokens and tokens[-1] in stops):
            scores = (model(input_ids=torch.tensor([prompt + tokens])).logits[0, -1] / (heat or 1)).log_softmax(-1)
            tokens.append(int(torch.multinomial(scores.exp(), 1, generator=generator) if heat else scores.argmax()))
            logprobs.append(scores[tokens[-1]])
        sequence = proto.SampledSequence(
            stop_reason=proto.STOP_REASON_STOP if tokens[-1] in stops else proto.STOP_REASON_LENGTH,
            tokens=numpy.array(tokens, "int32").tobytes(),
            logprobs=numpy.array(logprobs, "float32").tobytes(),
        )
        read = [torch.nan, *_logprobs(model, prompt[:-1], torch.tensor(prompt[1:]))] if body["prompt_logprobs"] else []
        return proto.SampleResponse(sequences=[sequence], prompt_logprobs=numpy.array(read, "float32").tobytes())


def _logprobs(model, ids, targets):
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1).gather(1, targets[:, None])[:, 0]


def _loss(name, logprobs, given_weights=None, given_logprobs=None, given_advantages=None):
    if name == "cross_entropy":
        return -(logprobs * given_weights).sum()
    ratio = (logprobs - given_logprobs).exp()
    limited = {"importance_sampling": ratio, "ppo": ratio.clamp(0.8, 1.2)}[name]
    return -torch.minimum(ratio * given_advantages, limited * given_advantages).sum()


class _Handler(RequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _send(self, status, content):
        kind = "application/x-protobuf" if hasattr(content, "SerializeToString") else "application/json"
        if not isinstance(content, bytes):
            content = json.dumps(content).encode() if isinstance(content, dict) else content.SerializeToString()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def do_POST(self):
        server, path, body, key = self.server, self.path.partition("?")[0], self.body, self.headers["X-API-Key"]
        if path.startswith("/signed/"):
            saved, _, file = path.removeprefix("/signed/").rpartition("/")
            refused = key or "signed" in server.failing
            self._send(*((403, {}) if refused else (200, server.saved[f"tinker://{saved}"][file])))
        elif path.endswith("/healthz"):
            self._send(200, {"status": "ok"})
        elif key != KEY:
            self._send(401, {"detail": f"{key} is not a valid key"})
        else:
            with server.lock:
                is_json = not path.endswith("/forward_backward")
                result = server.answer(self.command, path, json.loads(body or "{}") if is_json else body)
            if result is None:
                # The real one holds a poll open.
                threading.Event().wait(0.05)
            self._send(*((408, {"queue_state": "active"}) if result is None else (200, result)))

    do_GET = do_DELETE = do_POST


@contextlib.contextmanager
def stand_ins(base, cache, monkeypatch):
    """Tinker, and a Hub with its base, for engines that start inside this. There is no key yet."""
    with contextlib.closing(StandInTinker(base)) as tinker, contextlib.closing(StandInHub()) as hub:
        hub.models[MODEL], tinker.hub = base, hub
        variables = {"TINKER_BASE_URL": tinker.url, "HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache)}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for name in ("HF_HUB_OFFLINE", "TINKER_API_KEY", "TINKER_CREDENTIAL_CMD"):
            monkeypatch.delenv(name, raising=False)
        yield tinker
