# Every key that version 0.1.0 honours, and some that it accepts with a warning.

- op : project
  doc : Multiply `x` by `w`.
  args : (Tensor x, Tensor w, Tensor bias, int heads = 1, bool keep = false)
  arg_docs :
    heads : Divides the columns.
  output : Tensor(out), Tensor(spread), Tensor(count)
  infer_meta :
    checks :
      - shape(x)[-1] == shape(w)[0]
      - 0 < heads <= max(numel(w), ndim(x)) % 7
    outputs :
      out : dtype(x)[shape(x)[:-1], [1] if keep else [], shape(w)[1] // heads]
      spread : broadcast(x, bias)
      count : int64[()]
    spmd_rule : MatmulInferSpmd
  kernel :
    func : project
    data_type : x
    backend : w
    layout : x
    dtypes : float32, float16, bfloat16
    devices : cpu, gpu
    host : count
  optional : bias
  intermediate : count
  backward : project_grad
  sharding : x(*batch, k), w(k, j) -> out(*batch, j), spread(*batch, _), count(); sum(k, j, batch)
  legacy_names :
    x : X
    out : Out
  python :
    name : projected
    positional : x, w
  interfaces : paddle::dialect::InferSymbolicShapeInterface

- backward_op : project_grad
  forward : project (Tensor x, Tensor w, Tensor bias, int heads, bool keep)
    -> Tensor(out), Tensor(spread), Tensor(count)
  args : (Tensor x, Tensor w, Tensor count, Tensor out_grad, int heads)
  output : Tensor(x_grad), Tensor(w_grad)
  infer_meta :
    outputs :
      x_grad : like(x)
      w_grad : like(w)
  kernel :
    func : project_grad
  optional : w_grad
  no_need_buffer : x
  composite : project_grad(x, w, count, out_grad, heads, x_grad, w_grad)

- op : filled
  args : (IntArray shape, Scalar value = 1, Scalar(int) small = (2 << 4) - 1, Scalar[] values = {1, 2.5},
    int64_t big = INT64_MAX, float low = 0.5f, double high = std::numeric_limits<double>::infinity(),
    str lambda = "a", int[] ints = {1}, int64_t[] longs = {}, float[] floats = {1.5f}, str[] texts = {"x"},
    bool[] flags = {true}, double[] reals = {0.1}, DataType dtype = DataType::FLOAT32,
    DataLayout layout = DataLayout::NCHW, Place place = CPUPlace())
  output : Tensor
  infer_meta :
    func : phi::CreateInferMeta
    param : [shape, dtype]
  kernel :
    func : filled {dense -> dense}
    data_type : dtype
    backend : place
  support_tensor : [value]
  traits : paddle::dialect::ForwardOnlyTrait

- op : twos
  args : (int[] shape)
  output : Tensor(out)
  invoke : filled(shape, 2)

- op : pieces
  args : (Tensor x, int count)
  output : Tensor[](out){count > 0 ? count:x.dims()[0]}
  infer_meta :
    func : PiecesInferMeta
    param : [x, count, 8]
  kernel :
    func : pieces
    param : [x, 0.5]

- op : cube
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    func : UnchangedInferMeta
  kernel :
    func : cube
  inplace : (x -> out)
  traits : pir::UnaryElementWiseTrait

- op : flat
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : dtype(x)[numel(x)]
  kernel :
    func : flat
  view : (x -> out)

- op : share_each_
  args : (Tensor[] fp32_xs, int ring_id = 0)
  output : Tensor[](fp32_xs){fp32_xs.size()}
  kernel :
    func : share_each
  data_transform :
    skip_transform : fp32_xs
  inplace : (fp32_xs -> fp32_xs)
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait
  legacy_names : camel_case
