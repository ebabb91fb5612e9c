# Ops written as Paddle's developers write theirs.

- op : report
  doc : Each attribute as the kernel saw it.
  args : (Tensor x, Scalar value = std::numeric_limits<double>::infinity(),
    Scalar(int) small = (2 << 4) - 1, Scalar(int64_t) big = INT64_MAX / 4096, Scalar(float) real = 1.0f/8,
    Scalar(bool) flag = true, Scalar[] values = {1, 2.5}, IntArray sizes = {}, bool[] flags = {true, false},
    double[] reals = {0.1}, DataType dtype = DataType::INT16, DataLayout layout = DataLayout::kNHWC,
    Place place = {}, int ring_id = 7)
  output : Tensor(seen)
  infer_meta :
    outputs :
      seen : float64[15]
  kernel :
    func : report
    dtypes : float32

- op : filled
  args : (IntArray shape, Scalar value, DataType dtype = DataType::FLOAT32, Place place = CPUPlace())
  output : Tensor(out)
  infer_meta :
    func : CreateInferMeta
    param : [shape, dtype]
  kernel :
    func : filled
    param : [value]
    data_type : dtype
    backend : place
    dtypes : float32, int64

- op : twos
  args : (int[] shape)
  output : Tensor(out)
  invoke : filled(shape, 2, DataType::INT64)

- op : converted
  args : (Tensor x, DataType dtype = DataType::UNDEFINED)
  output : Tensor(out)
  infer_meta :
    func : phi::CreateLikeInferMeta
  kernel :
    func : converted {dense -> dense}
    param : [x]
    data_type : dtype > x
  backward : converted_grad

- backward_op : converted_grad
  forward : converted (Tensor x, DataType dtype) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  invoke : converted(out_grad, x.dtype())
  no_need_buffer : x

- op : imaginary
  doc : i times whichever is given.
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    func : SumInferMeta  # this library's, though Paddle has one
    param : [a, b, b, 8]
  kernel :
    func : imaginary
    data_type : complex(a), complex(b)
  optional : a, b

- op : pieces
  args : (Tensor x, IntArray sections, Scalar(int) axis = 0)
  output : Tensor[]{sections.size()}
  infer_meta :
    func : SplitInferMeta
  kernel :
    func : pieces
    dtypes : float32
  backward : pieces_grad

- backward_op : pieces_grad
  forward : pieces (Tensor x, IntArray sections, Scalar axis) -> Tensor[](out)
  args : (Tensor[] out_grad, Scalar axis)
  output : Tensor(x_grad)
  invoke : joined(out_grad, axis)

- op : joined
  args : (Tensor[] x, Scalar axis = 0)
  output : Tensor(out)
  infer_meta :
    func : ConcatInferMeta
  kernel :
    func : joined
    dtypes : float32

- op : slices
  args : (Tensor x, int axis = 0)
  output : Tensor[](out){axis < 0 ? x.dims()[x.dims().size() + axis]:x.dims()[axis]}
  infer_meta :
    func : UnbindInferMeta
  kernel :
    func : slices
    dtypes : float32

- op : chunks
  args : (Tensor x, int total, int each)
  output : Tensor[](out){(total + each - 1) / each}
  infer_meta :
    func : ChunksInferMeta
    param : [x]
  kernel :
    func : chunks
    param : [x, 0.5]
    dtypes : float32

- op : cube
  args : (Tensor x, Scalar gain = 1)
  output : Tensor(out)
  infer_meta :
    func : UnchangedInferMeta
    param : [x]
  kernel :
    func : cube
    dtypes : float32
  inplace : (x -> out)
  sharding : x(*i) -> out(*i)
  backward : cube_grad

- backward_op : cube_grad
  forward : cube (Tensor x, Scalar gain) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, Scalar gain, int power = 3)
  output : Tensor(x_grad)
  infer_meta :
    func : GeneralUnaryGradInferMeta
    param : [x]
  kernel :
    func : cube_grad
    dtypes : float32
  inplace : (out_grad -> x_grad)

- op : plus
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta :
    func : ElementwiseInferMeta
  kernel :
    func : plus
    dtypes : float32
  inplace : (x -> out)

- op : flat
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : dtype(x)[numel(x)]
  kernel :
    func : keep
    param : []
    data_type : DataType::FLOAT32
  view : (x -> out)
  backward : flat_grad

- backward_op : flat_grad
  forward : flat (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta :
    outputs :
      x_grad : like(x)
  kernel :
    func : keep
    param : []
    dtypes : float32
  view : (out_grad -> x_grad)
  no_need_buffer : x

- op : keywords
  args : (Tensor class, Tensor new, int template = 2, Scalar this = 3, bool operator = true, float T = 4)
  output : Tensor(delete)
  infer_meta :
    func : UnchangedInferMeta
    param : [class]
    checks :
      - template > 0
  kernel :
    func : keywords
    param : [class, new, T, this, template, operator]
    data_type : new
    dtypes : float32
  inplace : (class -> delete)
