# Ops that exercise the generator.

- op : scaled_product
  doc : 'factor * x * y, or factor * x without y. Text stays text: """ \ */ {{ 1 }} é'
  args : (Tensor x, Tensor y, float factor = 2.0f)
  output : Tensor(out)
  infer_meta :
    checks :
      - shape(y) == shape(x)
      - dtype(y) == dtype(x)
      - factor != 0
    outputs :
      out : like(x)
  kernel :
    func : scaled_product
  optional : y
  backward : scaled_product_grad
  tags : pure

- backward_op : scaled_product_grad
  forward : scaled_product (Tensor x, Tensor y, float factor = 2.0f) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad, float factor)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta :
    outputs :
      x_grad : like(x)
      y_grad : like(y)
  kernel :
    func : scaled_product_grad

- op : exp_each
  args : (Tensor[] xs)
  output : Tensor[](outs){xs.size()}, Tensor(total)
  infer_meta :
    outputs :
      outs : like(xs)
      total : float32[()]
  kernel :
    func : exp_each
    dtypes : float32
  backward : exp_each_grad
  legacy_names :
    xs : X
    outs : Out

- backward_op : exp_each_grad
  forward : exp_each (Tensor[] xs) -> Tensor[](outs), Tensor(total)
  args : (Tensor[] outs, Tensor[] outs_grad, Tensor total_grad)
  output : Tensor[](xs_grad){outs.size()}
  infer_meta :
    outputs :
      xs_grad : like(outs)
  kernel :
    func : exp_each_grad
    dtypes : float32

- op : echo
  args : (Tensor x, bool on = true, int lambda = -3, int64_t big = 5000000000, float small = 0.5f,
    double precise = 0.1, str text = "a, \"b\"", int[] ints = {1, 2}, int64_t[] longs = {},
    float[] floats = {1.5f}, str[] texts = {"x,y", "z"})
  output : Tensor(sums), Tensor(table)
  infer_meta :
    func : EchoInferMeta
    param : [x, ints]
    checks :
      - small <= 2.2
    outputs :
      sums : float64[10]
  kernel :
    func : echo

- op : bump_
  args : (Tensor x, bool fail = false)
  output : Tensor(x)
  kernel :
    func : bump
  inplace : (x -> x)
  traits : pir::SideEffectTrait

- op : bump_each_
  args : (Tensor[] xs)
  output : Tensor[](xs){xs.size()}
  kernel :
    func : bump_each
    dtypes : float32
  inplace : (xs -> xs)

- op : step_each_
  doc : As `bump_each_`, but an optimizer.
  args : (Tensor[] xs)
  output : Tensor[](xs){xs.size()}
  kernel :
    func : step_each
    dtypes : float32
  inplace : (xs -> xs)
  traits : paddle_ext::OptimizerTrait

# x plus the next number of one sequence, under each tag. `restart` begins the sequence again.
- op : noisy
  args : (Tensor x, bool restart = false)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : noisy
    dtypes : float32
  tags : random

- op : noisy_untagged
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : noisy_untagged
    dtypes : float32

- op : noisy_called_pure
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : noisy_called_pure
    dtypes : float32
  tags : pure

- op : shapes
  doc : Zeros, in the shapes that the rules give.
  args : (Tensor x, Tensor y, Tensor z, int axis = 0, int step = 1, bool keep = false, int[] more = {1})
  output : Tensor(spread), Tensor(reduced), Tensor(computed), Tensor(listed)
  infer_meta :
    checks :
      - shape(x)[-1] % step == 0
      - shape(z) == [shape(y)[-1]]
      - more[0] <= numel(shape(x)[1:])
    outputs :
      spread : broadcast(x, y, z)
      reduced : dtype(y)[shape(x)[:axis], [1] if keep else [], shape(x)[axis:][1:]]
      computed : int32[(shape(x)[axis] - 7) // -step + 7, max(shape(y)[0], 2) * min(len(more), ndim(x))]
      listed : (bool if keep else dtype(x))[more, more[-1]]
  kernel :
    func : shapes
  optional : z

- op : exp_times
  doc : exp(x) * y. Its gradient reads both an input and the output.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : exp_times
  backward : exp_times_grad

- backward_op : exp_times_grad
  forward : exp_times (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor y, Tensor out, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta :
    outputs :
      x_grad : like(out)
      y_grad : like(y)
  kernel :
    func : exp_times_grad
  optional : y_grad
  backward : exp_times_double_grad

- backward_op : exp_times_double_grad
  forward : exp_times_grad (Tensor y, Tensor out, Tensor grad_out) -> Tensor(grad_x), Tensor(grad_y)
  args : (Tensor y, Tensor out, Tensor grad_out, Tensor grad_x_grad, Tensor grad_y_grad)
  output : Tensor(y_grad), Tensor(out_grad), Tensor(grad_out_grad)
  infer_meta :
    outputs :
      y_grad : like(y)
      out_grad : like(out)
      grad_out_grad : like(out)
  kernel :
    func : exp_times_double_grad
  optional : grad_y_grad

- op : above_zero
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    func : AboveZeroInferMeta
  kernel :
    func : above_zero
  backward : above_zero_grad

- backward_op : above_zero_grad
  forward : above_zero (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta :
    outputs :
      x_grad : like(x)
  kernel :
    func : above_zero_grad

# x on top of x, with the mistake that `fault` names.
- op : twice
  args : (Tensor x, str fault)
  output : Tensor(out)
  infer_meta :
    func : TwiceInferMeta
  kernel :
    func : twice
    dtypes : float64
  backward : twice_grad

- backward_op : twice_grad
  forward : twice (Tensor x, str fault) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, str fault)
  output : Tensor(x_grad)
  infer_meta :
    outputs :
      x_grad : like(x)
  kernel :
    func : twice_grad
    dtypes : float64

# x * y * z in the dtype of x, which y must have too, under each way of casting.
- op : half_product
  args : (Tensor x, Tensor y, Tensor z)
  output : Tensor(out)
  infer_meta :
    checks :
      - dtype(y) == dtype(x)
      - dtype(z) == float32
    outputs :
      out : like(x)
  kernel :
    func : product
    dtypes : float32, float16, bfloat16
  optional : z
  backward : half_product_grad
  amp : half(x, y)

- backward_op : half_product_grad
  forward : half_product (Tensor x, Tensor y, Tensor z) -> Tensor(out)
  args : (Tensor y, Tensor z, Tensor out_grad)
  output : Tensor(x_grad)
  invoke : half_product(out_grad, y, z)
  optional : z

- op : full_product
  args : (Tensor x, Tensor y, Tensor z)
  output : Tensor(out)
  invoke : half_product(x, y, z)
  optional : z
  amp : float32

- op : promoted_product
  args : (Tensor x, Tensor y, Tensor z)
  output : Tensor(out)
  invoke : half_product(x, y, z)
  optional : z
  amp : promote

- op : uncast_product
  args : (Tensor x, Tensor y, Tensor z)
  output : Tensor(out)
  invoke : half_product(x, y, z)
  optional : z
  amp : none

- op : overrun_
  args : (Tensor x)
  output : Tensor(x_out)
  kernel :
    func : overrun
  inplace : (x -> x_out)
