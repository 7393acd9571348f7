"""TRL's `GRPOTrainer`, generating with an engine in each trainer process."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ramet.api.errors import InvalidInputError
from ramet.api.sampling import SamplingParams
from ramet.cluster.extras import require_extra
from ramet.llm import LLM
from ramet.models.spec import config_difference
from ramet.rollout.importance import DEFAULT_CAP, Mismatch, check_cap, importance_weights
from ramet.rollout.trainer_weights import trainer_weights

require_extra("trl")

from trl.trainer.grpo_trainer import GRPOTrainer  # noqa: E402

DEFAULT_GPU_SHARE = 0.3  # The rest is the trainer's.
_SAVE_IT = 'save the model, and name the folder in engine_options={"model": ...}'


class RametGRPOTrainer(GRPOTrainer):
    """Takes `GRPOTrainer`'s arguments. A `rollout_func` finds `trainer.llm` awake and current."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        engine_options: Mapping[str, Any] | None = None,
        enable_sleep: bool = False,
        importance_correction: bool | None = None,
        importance_cap: float = DEFAULT_CAP,
        **named: Any,
    ) -> None:
        """`engine_options` go to `LLM`. With `enable_sleep` it holds memory only to generate.

        `importance_correction` multiplies each token's loss by its truncated importance weight.
        By default it is on if the engine's products or cache have 8 bits.
        """
        check_cap(importance_cap)
        for rival in ("use_vllm", "use_transformers_continuous_batching"):
            if getattr(args, rival, False):
                raise InvalidInputError(f"{rival}=True, but Ramet generates here; leave it off")
        super().__init__(model, reward_funcs, args, *others, **named)
        self.llm = self._start_engine(dict(engine_options or {}))
        options = self.llm.options
        eight_bits = options.quantization is not None or options.kv_cache_dtype == "fp8"
        self.importance_correction = (
            eight_bits if importance_correction is None else importance_correction
        )
        self.importance_cap = importance_cap
        self._sleeps = enable_sleep
        self._loss_inputs: dict[str, Any] | None = None
        if enable_sleep:
            self.llm.sleep(2)

    def _start_engine(self, given: dict[str, Any]) -> LLM:
        device, processes = self.accelerator.device, self.accelerator.num_processes
        # The trainer's logprobs are after temperature and before any filter.
        needed: dict[str, Any] = {"logprobs_mode": "temperature_logprobs"}
        if processes > 1:
            needed["tensor_parallel_size"] = 1
        for name, value in needed.items():
            if given.get(name, value) != value:
                raise InvalidInputError(f"this trainer needs {name}={value!r}, not {given[name]!r}")
        policy: Any = self.model
        options: dict[str, Any] = {
            "model": getattr(policy, "name_or_path", None),
            "device": str(device) if device.type == "cuda" else "cpu",
            "seed": self.args.seed,
            "gpu_memory_utilization": None if given.get("kv_cache_tokens") else DEFAULT_GPU_SHARE,
            **needed,
            **given,
        }
        if not options["model"]:
            raise InvalidInputError(f"the model was not loaded from a checkpoint; {_SAVE_IT}")
        if options["seed"] is not None:  # Or processes that share a prompt would sample alike.
            options["seed"] += self.accelerator.process_index
        llm = LLM(sampling_params=self._read_sampling(), **options)
        # Updates bring only weights, so the engine would keep the config on disk.
        if what := config_difference(policy.config, llm.folder, llm.options):
            llm.close()
            raise InvalidInputError(
                f"the policy's config differs in {what} from that of {options['model']}, which "
                f"the engine reads; {_SAVE_IT}"
            )
        return llm

    def _read_sampling(self) -> SamplingParams:
        args: Any = self.args
        sampling = SamplingParams(
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p or 0.0,
            repetition_penalty=args.repetition_penalty,
            max_tokens=args.max_completion_length,
            # Exactly the tokens by which TRL tells a finished completion from a truncated one.
            stop_token_ids=tuple(token for token in self.eos_token_ids if token is not None),
            ignore_eos=True,
            detokenize=bool((args.generation_kwargs or {}).get("stop")),
        ).replace(**(args.generation_kwargs or {}))
        if sampling.n != 1 or sampling.seed is not None:
            raise InvalidInputError(
                "generation_kwargs cannot set n or seed, as TRL repeats each prompt itself; "
                "use GRPOConfig's num_generations and seed"
            )
        return sampling.replace(logprobs=0)

    def _generate(self, prompts: list[Any]) -> Any:
        # Every time: a step count would miss a checkpoint that was loaded since the last.
        self.llm.wake_up(["weights"])
        weights = trainer_weights(self.model, self._dist.gather_params)  # type: ignore[arg-type]
        self.llm.update_weights(weights, version=str(self.state.global_step))
        self.llm.wake_up()
        try:
            return super()._generate(prompts)
        finally:
            if self._sleeps:
                self.llm.sleep(2)

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        """Prompts come repeated, and the engine finds what they share."""
        if images and any(images):
            raise InvalidInputError("a prompt holds an image, and Ramet runs text models only")
        outputs = [result.outputs[0] for result in self.llm.generate(prompt_ids, use_tqdm=False)]
        return [o.token_ids for o in outputs], [o.token_logprobs for o in outputs], None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        self._loss_inputs = dict(inputs)  # A copy, as TRL may train on a batch again.
        try:
            return super()._compute_loss(model, self._loss_inputs)
        finally:
            self._loss_inputs = None

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **named: Any) -> Any:
        """The loss calls this before it reads the advantages, which saves us a forward pass."""
        results = super()._get_per_token_logps_and_entropies(*arguments, **named)
        if self._loss_inputs is not None:
            self._weigh(self._loss_inputs, results[0])
        return results

    def _weigh(self, inputs: dict[str, Any], logprobs: Tensor) -> None:
        if "sampling_per_token_logps" not in inputs:
            if self.importance_correction:
                raise InvalidInputError("importance_correction needs rollout_func's logprobs")
            return
        weights, mismatch = importance_weights(
            inputs.get("old_per_token_logps", logprobs),
            inputs["sampling_per_token_logps"],
            inputs["completion_mask"] * inputs.get("tool_mask", 1),
            self.importance_cap,
        )
        self._record(mismatch)
        if self.importance_correction:
            # Each of TRL's policy losses scales with a positive factor on the advantage.
            inputs["advantages"] = inputs["advantages"].view(len(weights), -1) * weights

    def _record(self, mismatch: Mismatch) -> None:
        figures = asdict(mismatch)
        own = torch.tensor([list(figures.values())], device=self.accelerator.device)
        metrics = self._metrics["train" if self.model.training else "eval"]  # type: ignore[union-attr]
        for name, values in zip(figures, self.accelerator.gather(own).T, strict=True):
            overall = values.max() if name.startswith("max") else values.mean()
            metrics[f"rollout/{name}"].append(float(overall))
