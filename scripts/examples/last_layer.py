"""A Bayesian last layer: train a network's features through the evidence, then predict."""

import jax
import jax.numpy as jnp
import optax

import jaxblr as blr

WIDTH = 16


def simulate(key, n):
    first, second = jax.random.split(key)
    x = jax.random.uniform(first, (n, 1), minval=-3, maxval=3)
    return x, jnp.sin(3 * x[:, 0]) * x[:, 0] + 0.2 * jax.random.normal(second, (n,))


def features(weights, x):
    """An intercept, then ReLU units. Units that die leave the evidence and its gradient finite."""
    hidden = jax.nn.relu(x @ weights["slopes"] + weights["biases"])
    return jnp.column_stack([jnp.ones(len(x)), hidden])


def prior(weights):
    return blr.nig(jnp.zeros(WIDTH + 1), jnp.exp(weights["log_variance"]), 1.0, 0.1)


def main(steps=1500):
    keys = jax.random.split(jax.random.key(0), 4)
    (x, y), (new_x, new_y) = simulate(keys[0], 300), simulate(keys[1], 1000)
    start = {
        "slopes": jax.random.normal(keys[2], (1, WIDTH)),
        "biases": jax.random.normal(keys[3], (WIDTH,)),
        "log_variance": jnp.zeros(()),
    }
    optimiser = optax.adam(0.03)

    def loss(weights):
        return -blr.log_evidence(prior(weights), features(weights, x), y)

    def step(carry, _):
        weights, state = carry
        move, state = optimiser.update(jax.grad(loss)(weights), state)
        return (optax.apply_updates(weights, move), state), None

    (trained, _), _ = jax.lax.scan(step, (start, optimiser.init(start)), length=steps)

    scores = {}
    for name, weights in (("untrained", start), ("trained", trained)):
        posterior = blr.update(prior(weights), features(weights, x), y)
        predicted = blr.predict(posterior, features(weights, new_x))
        lower, upper = predicted.interval(0.9)
        scores[name] = predicted.log_prob(new_y).mean(), jnp.mean((lower < new_y) & (new_y < upper))
        print(
            "{}: held-out log score {:.2f}, 90% intervals cover {:.0%}".format(name, *scores[name])
        )
    return scores


if __name__ == "__main__":
    main()
