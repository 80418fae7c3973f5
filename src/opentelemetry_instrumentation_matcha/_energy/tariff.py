"""What energy costs, in money and carbon, by the factors that the user gave. There are no defaults."""

from __future__ import annotations

from typing import NamedTuple

_JOULES_PER_KWH = 3.6e6


class Tariff(NamedTuple):
    """The price and the carbon intensity of electricity, as far as they are known."""

    price_per_kwh: float | None = None
    co2_g_per_kwh: float | None = None
    pue: float | None = None  # the facility's energy for each joule of the equipment's

    @classmethod
    def first_known(cls, *tariffs: Tariff) -> Tariff:
        """Return each factor from the first of the tariffs that has it."""
        return cls(*(next((one for one in factors if one is not None), None) for factors in zip(*tariffs, strict=True)))

    def cost(self, joules: float | None) -> float | None:
        """Return the cost of some energy, or None if it or the price is unknown."""
        return self._apply(self.price_per_kwh, joules)

    def co2_g(self, joules: float | None) -> float | None:
        """Return the grams of CO2 for some energy, or None if it or the intensity is unknown."""
        return self._apply(self.co2_g_per_kwh, joules)

    def _apply(self, per_kwh: float | None, joules: float | None) -> float | None:
        return None if per_kwh is None or joules is None else per_kwh * (self.pue or 1) * joules / _JOULES_PER_KWH
