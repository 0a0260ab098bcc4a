"""Samplers for any policy on a finite MDP, through its table of scores."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from pgjax.envs.finite import FiniteMDP
from pgjax.policies import Policy
from pgjax.sampling.blocks import ByCell
from pgjax.struct import PyTree


class ScoreTable(ByCell):
    """Any policy with few parameters: one product with its table of `scores` [S·A, D]."""

    scores: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.scores.shape[1], self.credit.width

    def features(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        credit = self.credit_by_cell(keys, valid).reshape(len(keys), len(self.scores), -1)
        return jnp.einsum("bcl,cd->bdl", credit, self.scores, precision="highest")


class Covariance(ByCell):
    """Any policy with more parameters than cells: only the credit's covariance is kept.

    `gram` is `scores` times its transpose.
    """

    scores: jax.Array
    gram: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scores), len(self.credit.lanes)

    def features(self, keys: jax.Array, valid: jax.Array) -> jax.Array:
        credit = self.credit_by_cell(keys, valid)[..., : len(self.credit.lanes)]
        return credit.reshape(len(keys), *self.shape)

    def squares(self, features: jax.Array, centre: jax.Array, valid: jax.Array) -> jax.Array:
        by_lane = jnp.moveaxis(features - centre * valid[:, None, None], 2, 0)
        return jnp.einsum("lbf,lbg->lfg", by_lane, by_lane, precision="highest")

    def total(self, squares: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.sum(squares * self.gram, axis=(1, 2)), 0)

    def in_parameters(self, means: jax.Array, squares: jax.Array) -> tuple[jax.Array, jax.Array]:
        half = jnp.einsum("lfg,gd->lfd", squares, self.scores, precision="highest")
        means = jnp.einsum("gfl,fd->gdl", means, self.scores, precision="highest")
        return means, jnp.maximum(jnp.sum(half * self.scores, axis=1), 0).T


def score_table(params: PyTree, policy: Policy, mdp: FiniteMDP) -> jax.Array:
    """ψ(s, a) as [S·A, D]."""
    flat, unflatten = ravel_pytree(params)

    def of_state(observation: PyTree, mask: jax.Array) -> jax.Array:
        return jax.jacrev(lambda flat: policy(unflatten(flat), observation, mask).logits)(flat)

    return jax.vmap(of_state)(mdp.observations, mdp.action_mask).reshape(-1, len(flat))
