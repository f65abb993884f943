"""Every continuous distribution that NumPyro exports is sampled rightly, or refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

import jaxblr as blr
from jaxblr.interop.numpyro_models import independent_model
from tests.mcmc.oracles import KEY, cdf_distance

NORMAL, GAMMA = dist.Normal(0.2, 1.0), dist.Gamma(2.0, 2.0)
HALVES, TWO = dist.Categorical(np.array([0.3, 0.7])), np.array([0.3, 0.6])
CORRELATION = np.array([[1.0, 0.5], [0.5, 1.0]])


def affine(base, loc, scale):
    return dist.TransformedDistribution(base, transforms.AffineTransform(loc, scale))


def mixed(*parts):
    return dist.MixtureGeneral(HALVES, parts, support=constraints.real)


# The arguments of each. A function stands for itself, under the name that follows a space.
SCALARS = {
    "AsymmetricLaplace": (0.0, 1.0, 2.0),
    "AsymmetricLaplaceQuantile": (0.0, 0.3, 0.2),
    "Beta": (2.0, 3.0),
    "BetaProportion": (0.3, 4.0),
    "Cauchy": (0.0, 0.1),
    "Chi2": (3.0,),
    "Dagum": (2.0, 3.0, 1.0),
    "DoublyTruncatedPowerLaw": (-2.0, 0.2, 3.0),
    "ExpandedDistribution": (GAMMA, (1,)),
    "Exponential": (2.0,),
    "FoldedDistribution": (dist.Uniform(-0.3, 0.9),),
    "Gamma": (0.7, 1.0),
    "Gompertz": (1.0, 2.0),
    "Gumbel": (0.0, 0.5),
    "HalfCauchy": (0.1,),
    "HalfNormal": (0.5,),
    "ImproperUniform": (constraints.less_than(0.4), (), ()),
    "InverseGamma": (3.0, 2.0),
    "Kumaraswamy": (2.0, 3.0),
    "Laplace": (0.0, 0.3),
    "LeftTruncatedDistribution": (dist.Laplace(0.0, 1.0), 0.6),
    "LeftTruncatedGamma": (GAMMA, 0.6),
    "Levy": (0.1, 0.5),
    "Logistic": (0.0, 0.3),
    "LogNormal": (0.0, 1.0),
    "LogUniform": (0.01, 3.0),
    "LowerTruncatedPowerLaw": (-2.0, 0.2),
    "MaskedDistribution": (GAMMA, False),
    "Mixture": (HALVES, [dist.Uniform(-1.0, 0.0), dist.Uniform(0.7, 2.0)]),
    "MixtureGeneral": (HALVES, [dist.Laplace(0.0, 0.01), NORMAL]),
    "MixtureSameFamily": (HALVES, dist.LogNormal(np.array([-3.0, 0.0]), TWO)),
    "Normal": (0.0, 0.3),
    "Pareto": (0.3, 2.0),
    "RelaxedBernoulli": (1.5, 0.3),
    "RelaxedBernoulliLogits": (1.5, 0.3),
    "RightTruncatedDistribution": (dist.Logistic(0.0, 1.0), 0.3),
    "RightTruncatedGamma": (GAMMA, 0.6),
    "SoftLaplace": (0.0, 0.3),
    "StudentT": (3.0, 0.0, 0.2),
    "TransformedDistribution": (dist.HalfNormal(1.0), transforms.AffineTransform(0.0, -1.0)),
    "TransformedDistribution shifted": (
        dist.Exponential(1.0),
        transforms.AffineTransform(1.0, 1.0),
    ),
    "TransformedDistribution of a mixture": (
        mixed(affine(dist.Exponential(2.0), 0.0, -1.0), dist.Uniform(0.5, 1.0)),
        [transforms.ExpTransform(), transforms.AffineTransform(2.0, -1.0)],
    ),
    "TruncatedPolyaGamma": (),
    "TwoSidedTruncatedDistribution": (dist.Cauchy(0.0, 1.0), 0.1, 0.6),
    "TwoSidedTruncatedGamma": (GAMMA, 0.1, 0.6),
    "Uniform": (0.6, 2.0),
    "VonMises": (0.0, 3.0),
    "Weibull": (1.0, 2.0),
}
FACTORIES = {
    "TruncatedCauchy": dist.TruncatedCauchy(0.0, 1.0, low=0.5),
    "TruncatedDistribution": dist.TruncatedDistribution(NORMAL, high=0.3),
    "TruncatedNormal": dist.TruncatedNormal(0.0, 1.0, low=-0.2, high=0.5),
}
VECTORS = {
    "CAR": (np.zeros(2), 0.5, 2.0, np.array([[0.0, 1.0], [1.0, 0.0]])),
    "CirculantNormal": (np.zeros(2), np.array([1.0, 0.5])),
    "Dirichlet": (np.array([2.0, 3.0]),),
    "EulerMaruyama": (np.array([0.0, 1.0]), lambda x, t: (-x / 2, 0.5), NORMAL),
    "GaussianCopula": (dist.Laplace(np.zeros(2), 0.5), CORRELATION),
    "GaussianCopulaBeta": (np.full(2, 2.0), np.full(2, 3.0), CORRELATION),
    "GaussianRandomWalk": (0.5, 2),
    "Independent": (affine(dist.HalfNormal(TWO), 0.2, -1.0), 1),
    "LowRankMultivariateNormal": (np.zeros(2), np.ones((2, 1)), TWO),
    "MixtureSameFamily joint": (
        HALVES,
        dist.MultivariateNormal(
            np.array([[0.0, 0.0], [1.0, 0.5]]), np.array([1e-3, 1.0])[:, None, None] * CORRELATION
        ),
    ),
    "MultivariateNormal": (np.zeros(2), CORRELATION),
    "MultivariateStudentT": (3.0, np.zeros(2), np.linalg.cholesky(CORRELATION)),
    "SineBivariateVonMises": (0.0, 0.5, 2.0, 3.0, 0.5),
    "SineSkewed": (dist.VonMises(np.zeros(2), 2.0).to_event(1), np.array([0.3, -0.2])),
    "TransformedDistribution joint": (
        dist.HalfNormal(np.ones(2)),
        transforms.LowerCholeskyAffine(np.zeros(2), np.array([[1.0, 0.0], [1.0, 1.0]])),
    ),
    "ZeroSumNormal": (1.0, (2,)),
}
EYE = np.eye(2)
REFUSED = {
    "Delta": (0.0,),
    "Distribution": (),
    "GaussianStateSpace": (2, EYE, EYE),
    "HurdleGamma": (0.3, 2.0, 1.0),
    "HurdleLogits": (GAMMA, 0.3),
    "HurdleLogNormal": (0.3, 0.0, 1.0),
    "HurdleProbs": (GAMMA, 0.3),
    "IntervalCensoredDistribution": (NORMAL, False, False),
    "InverseWishart": (4.0, EYE),
    "InverseWishartCholesky": (4.0, EYE),
    "LeftCensoredDistribution": (NORMAL, True),
    "LKJ": (2,),
    "LKJCholesky": (2,),
    "MatrixNormal": (0 * EYE, EYE, EYE),
    "Poisson": (1.0,),
    "ProjectedNormal": (np.ones(2),),
    "RightCensoredDistribution": (NORMAL, True),
    "Unit": (0.0,),
    "Wishart": (4.0, EYE),
    "WishartCholesky": (4.0, EYE),
}
DISCRETE = (
    "Bernoulli Binomial Categorical DiscreteUniform Geometric Multinomial OrderedLogistic Poisson "
    "ZeroInflated"
)
# NumPyro draws from these only with other packages, or not at all. They state their supports.
BY_GRID = "ImproperUniform", "MaskedDistribution", "TruncatedGamma", "GaussianCopulaBeta"
QUICK = ("TransformedDistribution",)


def build(name, table):
    if not hasattr(dist, family := name.split()[0]):
        pytest.skip(f"this NumPyro has no {family}")
    return FACTORIES.get(name) or getattr(dist, family)(*table[name])


def test_every_export_is_tried():
    tried = {*SCALARS, *FACTORIES, *VECTORS, *REFUSED}
    # These two only choose among classes that are tried.
    tried |= {"HurdleDistribution", "TruncatedGamma"}
    exported = {name for name in dist.__all__ if name[0].isupper()}
    left = {
        x
        for x in exported - tried
        if "Relaxed" in x or not any(word in x for word in DISCRETE.split())
    }
    assert not left


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_density_is_refused_by_name(name):
    with pytest.raises(ValueError, match=name):
        blr.independent(build(name, REFUSED))


def test_a_point_mass_or_a_fold_is_refused_inside_others():
    with pytest.raises(ValueError, match="not Delta"):
        blr.independent(affine(mixed(dist.Delta(0.0), NORMAL), 0.0, 2.0))
    with pytest.raises(ValueError, match="Use FoldedDistribution"):
        blr.independent(dist.TransformedDistribution(NORMAL, transforms.AbsTransform()))


def check(prior, p, name):
    """Against the prior's own draws weighed by the likelihood, or else against a grid."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8, p))
    y = X @ np.full(p, 0.5) + rng.normal(size=8)
    draws = blr.run_mcmc(KEY, blr.independent(prior, sigma=1.0), X, y)
    assert draws.status == 0
    if name.endswith(BY_GRID):
        axis = np.linspace(-4, 5, 20_001) if p == 1 else np.linspace(0.001, 0.999, 500)
        points = np.stack(np.meshgrid(*[axis] * p), -1).reshape(-1, *prior.event_shape)
        points = points[np.asarray(prior.support(points))]
        points, log_prior = points.reshape(-1, p), np.asarray(prior.log_prob(points))
    else:
        # Draws owe nothing to `log_prob` or to `support`, which are what can mislead.
        points, log_prior = np.asarray(prior.sample(KEY, (200_000,))).reshape(-1, p), 0
    weights = np.exp(log_prior + stats.norm.logpdf(y, points @ X.T).sum(1))
    for values, own in zip(np.asarray(draws.params.beta).T, points.T, strict=True):
        order = np.argsort(own)
        assert cdf_distance(values, own[order], weights[order]) < 0.06
        # Every draw is beside a point of the support, and so in no gap of it.
        nearest = own[order][
            np.clip(np.searchsorted(own[order], values) - np.array([[1], [0]]), 0, len(own) - 1)
        ]
        assert np.quantile(np.abs(nearest - values).min(0), 0.999) < 0.01


def marked(names):
    return [x if x in QUICK else pytest.param(x, marks=pytest.mark.thorough) for x in names]


@pytest.mark.parametrize("name", marked([*SCALARS, *FACTORIES]))
def test_a_scalar_prior(name):
    check(build(name, SCALARS), 1, name)


@pytest.mark.parametrize("name", marked(VECTORS))
def test_a_joint_prior(name):
    check(build(name, VECTORS), 2, name)


def test_log_joint_is_minus_infinity_outside_an_inner_support():
    prior = blr.independent(affine(dist.Exponential(2.0), 1.0, 1.0), sigma=1.0)

    def value(beta):
        return blr.log_joint(blr.Params(beta[None], 1.0), prior, [[1.0]], [0.0])

    values, slopes = jax.vmap(jax.value_and_grad(value))(jnp.array([0.5, 1.5]))
    expected = stats.expon.logpdf([0.5, 1.5], 1, 0.5) + stats.norm.logpdf([0.5, 1.5])
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    np.testing.assert_allclose(slopes, [-0.5, -3.5])


def test_the_reference_model_keeps_to_an_inner_support():
    prior = blr.independent(affine(dist.HalfNormal(1.0), 0.0, -1.0), sigma=1.0)
    data = prior, np.ones((1, 1)), np.zeros(1)
    found = [
        log_density(independent_model, data, {}, {"beta": np.array([b])})[0] for b in (0.5, -0.5)
    ]
    np.testing.assert_allclose(found, [-np.inf, np.log(2) + 2 * stats.norm.logpdf(0.5)], rtol=1e-6)
    assert Predictive(independent_model, num_samples=50)(KEY, *data[:2])["beta"].max() < 0
