"""A curve of Gaussian bumps: NUTS learns their width and size, and their weights are exact."""

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import LogNormal
from numpyro.infer import MCMC, NUTS

import jaxblr as blr
from jaxblr.interop.numpyro_adapters import collapsed_regression, draw_collapsed

BUMPS, SHAPE, SCALE = 16, 1.0, 0.01


def basis(t, width):
    return jnp.exp(-(((t[:, None] - jnp.linspace(0, 6, BUMPS)) / width) ** 2) / 2)


def sample_shape():
    """The width of the bumps, and the prior variance of their weights over σ²."""
    return numpyro.sample("width", LogNormal(-1, 1)), numpyro.sample("variance", LogNormal(2, 2))


def model(t, y):
    width, variance = sample_shape()
    prior = blr.nig(jnp.zeros(BUMPS), variance, SHAPE, SCALE)
    collapsed_regression("weights", prior, basis(t, width), y)


def curve(t):
    return jnp.sin(2 * t) + 0.5 * jnp.cos(3 * t)


def simulate(n=200):
    t = jnp.linspace(0, 6, n)
    return t, curve(t) + 0.2 * jax.random.normal(jax.random.key(0), (n,))


def main(draws=1000):
    t, y = simulate()
    mcmc = MCMC(NUTS(model), num_warmup=draws, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(1), t, y)
    samples = mcmc.get_samples()
    weights = draw_collapsed(jax.random.key(2), model, samples, t, y)["weights"]

    curves = jax.vmap(lambda width, beta: basis(t, width) @ beta)(samples["width"], weights.beta)
    error = jnp.sqrt(jnp.mean((curves.mean(0) - curve(t)) ** 2))
    noise = jnp.sqrt(weights.sigma2).mean()
    print(f"width {samples['width'].mean():.2f}, noise {noise:.3f}, error of the curve {error:.3f}")
    return error, noise


if __name__ == "__main__":
    main()
