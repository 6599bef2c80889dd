"""A JAX training loop.

    python examples/jax_loop.py

With output="jax" the batches arrive as JAX arrays on the default device.
"""

from stripes import CLASSES, SIDE, Stripes

from potluck import DataLoader


def main():
    # Workers import this file again, and have no use for JAX.
    import jax
    import jax.numpy as jnp

    def loss(weights, images, labels):
        log_chances = jax.nn.log_softmax(images @ weights)
        return -jnp.take_along_axis(log_chances, labels[:, None], axis=1).mean()

    @jax.jit
    def step(weights, images, labels):
        value, gradient = jax.value_and_grad(loss)(weights, images, labels)
        return weights - 0.01 * gradient, value

    loader = DataLoader(
        Stripes(1024),
        batch_size=64,
        shuffle=True,
        # Batches of one shape, so `step` is compiled once.
        drop_last=True,
        num_workers=1,
        # JAX runs threads, and a process forked from it may deadlock.
        multiprocessing_context="spawn",
        share="stripes",
        output="jax",
    )
    weights = jnp.zeros((SIDE * SIDE, CLASSES))
    for epoch in range(3):
        total = 0
        for images, labels in loader:
            weights, value = step(weights, images, labels)
            total += value
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    main()
