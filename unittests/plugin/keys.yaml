# Sizes that depend on the data, float8, devices, and ops that stand for stock ones.
- op : positives (old_positives)
  args : (Tensor x, int fault = 0)
  output : Tensor(values), Tensor(places)
  infer_meta :
    outputs :
      values : dtype(x)[-1]
      places : int64[-1, 1]
  kernel :
    func : positives
  tags : pure
  legacy_names : camel_case
  backward : positives_grad

- backward_op : positives_grad
  forward : positives (Tensor x, int fault) -> Tensor(values), Tensor(places)
  args : (Tensor x, Tensor values_grad)
  output : Tensor(x_grad)
  infer_meta :
    outputs :
      x_grad : like(x)
  kernel :
    func : positives_grad

- op : narrow
  args : (Tensor x, DataType dtype = DataType::FLOAT8_E4M3FN)
  output : Tensor(out)
  infer_meta :
    checks :
      - dtype in [float8_e4m3fn, float8_e5m2]
    outputs :
      out : dtype[shape(x)]
  kernel :
    func : narrow
    data_type : dtype
    dtypes : float8_e4m3fn, float8_e5m2
  backward : narrow_grad

- backward_op : narrow_grad
  forward : narrow (Tensor x, DataType dtype) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  invoke : widen(out_grad, out_grad)

- op : widen
  args : (Tensor x, Tensor other)
  output : Tensor(out)
  infer_meta :
    checks :
      - dtype(other) in (int32, dtype(x))
      - shape(x)[0] in [2, 4]
    outputs :
      out : float32[shape(x)]
  kernel :
    func : widen
    param : [x]
    dtypes : float8_e4m3fn, float8_e5m2
  optional : other
  backward : widen_grad

- backward_op : widen_grad
  forward : widen (Tensor x, Tensor other) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  invoke : narrow(out_grad, x.dtype())

- op : only_gpu
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : only_gpu
    devices : gpu
  tags : pure

- op : log_first (old_log_first)
  args : (Tensor x, str path, int ring_id = 0, DataType dtype = DataType::FLOAT32, Scalar note = 0)
  output :
  kernel :
    func : log_first
  legacy_names :
    x : X
    path : FilePath

- op : double_each (old_double_each)
  args : (Tensor[] xs)
  output : Tensor[](outs){xs.size()}
  infer_meta :
    outputs :
      outs : like(xs)
  kernel :
    func : double_each
  inplace : (xs -> outs)
  legacy_names : camel_case

- op : receive (old_receive)
  args : (int[] sizes, DataType dtype = DataType::FLOAT32, bool[] flags = {}, double[] weights = {})
  output : Tensor(out)
  infer_meta :
    outputs :
      out : dtype[sizes]
  kernel : none
  legacy_names : camel_case

- op : pull_rows (old_pull_rows)
  args : (Tensor table, Tensor[] ids, int width = 1)
  output : Tensor[](rows){ids.size()}
  kernel : none
  optional : table
  legacy_names : camel_case
  backward : push_rows

- backward_op : push_rows (old_push_rows)
  forward : pull_rows (Tensor table, Tensor[] ids, int width) -> Tensor[](rows)
  args : (Tensor[] ids, Tensor[] rows_grad, int width)
  output : Tensor[](sent){rows_grad.size()}
  kernel : none
  inplace : (rows_grad -> sent)
  legacy_names :
    ids : Ids
    rows_grad : Rows@GRAD
    sent : Rows@GRAD
