"""Which terms of a formula are marginal to which.

An interaction's columns are contrasts against the baselines of its factors. Without its main
effects, what they span would depend on those baselines (Nelder, 1977).
"""

import itertools

from jaxblr.tables.design import Design
from jaxblr.tables.formula import term_label
from jaxblr.tables.problems import InputError, quoted


def margins(design: Design) -> dict[str, list[str]]:
    """For each interaction, the terms of the formula that are made of some of its parts."""
    terms = {
        term_label(term): {part.label for part in term} for term in design.formula.terms if term
    }
    products = {name: parts for name, parts in terms.items() if len(parts) > 1}
    factors = {part.label for part in design.formula.predictors if design.is_factor(part)}
    for (first, a), (second, b) in itertools.combinations(products.items(), 2):
        # The columns of a margin that two terms share, and the formula lacks, go to one of them.
        if a & b and a ^ b <= factors and a & b not in terms.values():
            raise InputError(
                f"To average over {quoted(first)} and {quoted(second)}, add the term that they "
                f"share, {quoted(':'.join(sorted(a & b)))}. Without it, baselines would matter."
            )
    found = {name: [other for other, b in terms.items() if b < a] for name, a in products.items()}
    return {name: others for name, others in found.items() if others}
