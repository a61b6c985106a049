import pymc as pm
import pytensor
import pytensor.tensor as pt


def predict(observed, m, v, q, r):
    gain = v / (v + r)
    return m + gain * (observed - m), gain * r + q


def back(own, pull, following):
    return own + pull * following


def model(y):
    # A Kalman filter integrates the levels out; a backward pass turns the noise z into a draw of them.
    sigma_level = pm.HalfNormal("sigma_level", 100)
    sigma_y = pm.HalfNormal("sigma_y", 200)
    z = pm.Normal("z", shape=len(y))
    q, r = sigma_level**2, sigma_y**2

    first = [pt.constant(x, dtype="float64") for x in (1000, 200**2)]
    later = pytensor.scan(predict, pt.as_tensor(y[:-1]), first, [q, r], return_updates=False)
    m, v = (pt.concatenate([head[None], tail]) for head, tail in zip(first, later, strict=True))
    pm.Normal("y", m, pt.sqrt(v + r), observed=y)

    gain = v / (v + r)
    m, v = m + gain * (y - m), gain * r
    pull = (v / (v + q))[-1].set(0)
    own = (1 - pull) * m + pt.sqrt((1 - pull) * v) * z
    level = pytensor.scan(back, [own[::-1], pull[::-1]], pt.zeros(()), return_updates=False)
    pm.Deterministic("level", level[::-1])
