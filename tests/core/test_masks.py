import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from dropreg.core import masks
from dropreg.core.noise import LAWS


def draw(keep, noise="bernoulli", shape=(400, 500)):
    first, second = jax.random.split(jax.random.key(0))
    words = masks.mix_words(
        masks.random_words(first, (shape[0], 1)), masks.random_words(second, (1, shape[1]))
    )
    return np.asarray(LAWS[noise](jnp.array(keep), jnp.array(1 - keep)).draw(words))


@pytest.mark.parametrize("keep", [0.003, 0.3, 0.8, 0.997])
def test_units_stay_with_probability_keep(keep):
    kept = draw(keep) > -1
    assert stats.binomtest(int(kept.sum()), kept.size, keep).pvalue > 1e-4


@pytest.mark.parametrize("keep", [1e-6, 0.1, 0.5, 1 - 1e-7, 1.0])
def test_threshold_resolves_the_rarer_outcome(keep):
    threshold = int(masks.keep_threshold(jnp.float32(keep), jnp.float32(1 - keep)))
    assert abs((threshold + 1) / 2**32 - keep) <= 2**-32 + 1e-7 * min(keep, 1 - keep)


def test_masks_that_share_a_bank_are_uncorrelated():
    correlations = np.corrcoef(draw(0.7, shape=(4000, 200)).T)[np.triu_indices(200, 1)]
    assert abs(correlations.mean()) < 0.005


def test_gaussian_noise_has_the_variance_of_bernoulli_noise():
    assert stats.kstest(draw(0.8, "gaussian").ravel(), stats.norm(0, 0.5).cdf).pvalue > 1e-4


def test_x64_does_not_change_the_masks():
    single = draw(0.7) > -1
    with jax.enable_x64(True):
        np.testing.assert_array_equal(draw(0.7) > -1, single)


def looks_independent(kept, keep):
    """Whether pairs of rows, and the batch statistics of units, vary as under independent masks."""
    rows, units = kept.shape[1:]
    noise = (kept - keep) / np.sqrt(keep * (1 - keep))
    pairs = (noise @ noise.mT)[:, *np.triu_indices(rows, 1)].ravel() / np.sqrt(units)
    counts = np.bincount(kept.sum(1).ravel(), minlength=rows + 1)
    expected = stats.binom(rows, keep).pmf(np.arange(rows + 1)) * counts.sum()
    often = expected > 20
    misfit = ((counts - expected)[often] ** 2 / expected[often]).sum()
    binomial = stats.chi2(often.sum()).sf(misfit) > 1e-4
    return binomial and abs(pairs).max() < 5.5 and abs(stats.kurtosis(pairs)) < 0.1


@pytest.mark.parametrize("keep", [0.3, 0.5, 0.9])
def test_a_training_batchs_masks_are_as_good_as_independent(keep):
    def weakly_mixed(key, rows, units):
        words = masks.random_words(key, (rows + units,))
        return masks.mix_words(words[None, rows:], words[:rows, None])

    keys = jax.random.split(jax.random.key(0), 200)
    for words, verdict in (masks.grid_words, True), (weakly_mixed, False):
        drawn = np.asarray(jax.vmap(lambda key, words=words: words(key, 32, 1024))(keys))
        assert looks_independent(drawn < keep * 2**32, keep) == verdict
