# Ops that are only a formula. unittests/kernels/test_formula_kernels.py has many more.

- op : unit_length
  args : (Tensor x, Tensor weight, float epsilon = 1.0e-6f)
  output : Tensor(out)
  compute : |
    length = sqrt(sum(x * x) + epsilon)
    out = x / length * weight

- op : packed_swiglu
  args : (Tensor x)
  output : Tensor(out)
  compute : |
    gate, value = split(x)
    out = gate * sigmoid(gate) * value

# Its names are taken in C++ or in the generated code.
- op : awkward
  args : (Tensor row, Tensor this, int at = 2, bool signed = true)
  output : Tensor(double), Tensor(EOF)
  compute : |
    Exp = row * at  # a comment that ends in \
    double = where(signed, Exp, abs(Exp)) + this
    EOF = mean(log(row))

- op : residual
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  compute : out = x + y * erf(y)

# One output is a step of the other. No other test has this norm, so none of them is fused by it.
- op : add_l1_norm
  args : (Tensor x, Tensor y, Tensor weight)
  output : Tensor(total), Tensor(out)
  compute : |
    total = x + y
    out = total / mean(abs(total)) * weight
