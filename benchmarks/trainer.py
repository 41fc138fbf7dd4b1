"""Trains Tunix's Qwen3 with Tunix's own trainer, on a 2 x 2 mesh, from a `SequenceLoader`.

The weights are small and random, and the four devices are CPUs. The loader's batches reach the
trainer with no reshaping. Requires `google-tunix`.
"""

import argparse

import jax
import numpy as np
import optax
from common import print_versions, report_target
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer

import jbatch

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# The number of first and of last steps whose mean losses are compared.
WINDOW_STEPS = 5


def create_sharded_model(mesh):
    config = qwen3.ModelConfig(
        num_layers=2,
        vocab_size=jbatch.datasets.VOCABULARY_SIZE,
        embed_dim=32,
        hidden_dim=64,
        num_heads=4,
        head_dim=8,
        num_kv_heads=2,
        rope_theta=10_000,
        norm_eps=1e-6,
    )
    model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    state = nnx.state(model)
    nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
    return model


def make_model_inputs(batch):
    """Returns the arguments of Tunix's default loss, which shifts the tokens and their mask."""
    return {
        "input_tokens": batch.tokens,
        "input_mask": batch.mask & (batch.positions > 0),  # No sequence predicts the next one.
        "positions": batch.positions,
        "attention_mask": batch.attention_mask()[:, 0],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    print_versions("flax", "google-tunix")
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    loader = jbatch.SequenceLoader(
        jbatch.datasets.program_tokens().test[:200],
        args.length,
        batch_size=4,
        layout="packed",
        overlong="split",
        shuffle=True,
        sharding=jax.NamedSharding(mesh, jax.P("fsdp")),
        merge_device_axis=True,
    )
    print(f"Tokens: {jax.typeof(loader.epoch(0)[0].tokens)}. Steps in an epoch: {len(loader)}.")
    compiled_names = []

    def record_compilation(event, duration, fun_name="", **kwargs):
        if event == COMPILE_EVENT:
            compiled_names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    with mesh:  # The trainer reads this context, and not that of `jax.set_mesh`.
        config = peft_trainer.TrainingConfig(eval_every_n_steps=args.steps)
        trainer = peft_trainer.PeftTrainer(create_sharded_model(mesh), optax.adam(1e-2), config)
        trainer.with_gen_model_input_fn(make_model_inputs)
        trainer.train(loader.repeat(steps=args.steps))
    losses = trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, "loss", "train")
    first_loss = np.mean(losses[:WINDOW_STEPS])
    last_loss = np.mean(losses[-WINDOW_STEPS:])
    print(f"Loss over {trainer.train_steps} steps: {first_loss:.3f} to {last_loss:.3f}.")
    report_target("final loss as a fraction of the initial", last_loss / first_loss, maximum=0.8)
    compile_count = sum("train_step" in name for name in compiled_names)
    assert compile_count, f"No train step is among the compiled functions {compiled_names}."
    report_target("compilations of the train step", compile_count, maximum=1)


if __name__ == "__main__":
    main()
