# An input named weight or bias has one row. cosine and sine have 512, and need no gradient.

- op : swiglu
  args : (Tensor gate, Tensor value)
  output : Tensor(out)
  compute : |
    out = gate * sigmoid(gate) * value

- op : bias_gelu
  args : (Tensor x, Tensor bias)
  output : Tensor(out)
  compute : |
    shifted = x + bias
    out = 0.5 * shifted * (1 + erf(shifted * 0.7071067811865476))

- op : mish
  args : (Tensor x)
  output : Tensor(out)
  compute : |
    out = x * tanh(where(x > 20, x, log1p(exp(x))))

- op : add_rms_norm
  args : (Tensor x, Tensor residual, Tensor weight)
  output : Tensor(out), Tensor(total)
  compute : |
    total = x + residual
    out = total * rsqrt(mean(total * total) + 1e-6) * weight

- op : softmax
  args : (Tensor x)
  output : Tensor(out)
  compute : |
    e = exp(x - amax(x))
    out = e / sum(e)

- op : rotary
  args : (Tensor x, Tensor cosine, Tensor sine)
  output : Tensor(out)
  compute : |
    a, b = split(x)
    out = concat(a * cosine - b * sine, b * cosine + a * sine)
