import pytest
import torch

from halation.models.ema import EMA, EMAConfig, power_exponent


def average_of_a_ramp(config, steps):
    network = torch.nn.Linear(1, 1, bias=False)
    network.weight.data.fill_(1000)
    ema = EMA(network, config)
    for step in range(1, steps + 1):
        network.weight.data.fill_(step)
        ema.update(step)
    return network, ema


def test_the_power_profile():
    gamma = power_exponent(0.1)
    assert gamma == pytest.approx(6.937, abs=1e-3)
    expected = sum(step * (step ** (gamma + 1) - (step - 1) ** (gamma + 1)) for step in range(1, 21)) / 20 ** (
        gamma + 1
    )
    assert float(average_of_a_ramp(EMAConfig(), 20)[1].weights["weight"]) == pytest.approx(expected)


def test_constant_decay():
    assert float(average_of_a_ramp(EMAConfig(decay=0.5), 2)[1].weights["weight"]) == 1000 / 4 + 1 / 4 + 2 / 2


def test_live_weights_come_back_after_nesting_and_an_exception():
    network, ema = average_of_a_ramp(EMAConfig(decay=0.5), 1)
    with pytest.raises(ZeroDivisionError), ema.applied():
        with ema.applied():
            assert network.weight.item() == 500.5
        assert network.weight.item() == 500.5
        raise ZeroDivisionError
    assert (network.weight.item(), float(ema.weights["weight"])) == (1, 500.5)
