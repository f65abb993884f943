"""Thompson sampling for a contextual bandit: 256 seeds × 8 arms, in one `scan`."""

import jax
import jax.numpy as jnp

import jaxblr as blr

ARMS, FEATURES = 8, 5


def main(seeds=256, rounds=1000):
    truth = jax.random.normal(jax.random.key(0), (seeds, ARMS, FEATURES))
    # A carry keeps its shape, so each seed and arm starts with a prior of its own.
    prior = blr.nig(jnp.zeros(FEATURES), 1.0, 2.0, 2.0).broadcast_to((seeds, ARMS))

    def play(belief, key):
        context_key, draw_key, noise_key = jax.random.split(key, 3)
        context = jax.random.normal(context_key, (seeds, 1, FEATURES))
        believed = blr.sample(draw_key, belief, 1).beta[:, :, 0]
        pulled = jax.nn.one_hot(jnp.argmax((believed * context).sum(-1), -1), ARMS, dtype=bool)
        expected = (truth * context).sum(-1)
        reward = expected + jax.random.normal(noise_key, (seeds, 1))
        # Every arm is offered one row, and the mask hides it from those that were not pulled.
        belief = blr.update(belief, context[:, :, None], reward[..., None], mask=pulled[..., None])
        return belief, jnp.mean(expected.max(-1) - (expected * pulled).sum(-1))

    _, regret = jax.lax.scan(play, prior, jax.random.split(jax.random.key(1), rounds))
    early, late = regret[: rounds // 10].mean(), regret[-rounds // 10 :].mean()
    print(f"regret a round: {early:.3f} in the first tenth, {late:.3f} in the last")
    return early, late


if __name__ == "__main__":
    main()
