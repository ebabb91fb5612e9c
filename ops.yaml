# Every op of paddle_ext, declared once. docs/reference/op-spec.md describes the keys.

- op : distributed_fused_lamb_init_
  doc : |
    Lay parameters out in flat buffers, and create one rank's share of the LAMB state.

    Every parameter and gradient becomes a view of a flat buffer, with its value kept. Nothing is
    communicated. The result holds the state that `distributed_fused_lamb` takes, by the same names.
  args : &init_args (Tensor[] param, Tensor[] grad, float beta1 = 0.9f, float beta2 = 0.999f,
    int[] apply_weight_decay = {}, int alignment = 128, int rank = 0, int nranks = 1,
    bool use_global_beta_pow = true)
  arg_docs :
    param : The parameters, with fully known shapes. They are float32, or one of float16 and
      bfloat16, which get float32 masters.
    grad : A gradient for each parameter. One that is unallocated (None in dygraph) becomes zeros.
      The list itself may be None.
    beta1 : Decay rate of the first moment.
    beta2 : Decay rate of the second moment.
    apply_weight_decay : 1 or 0 for each parameter. By default all are decayed.
    alignment : Each parameter starts at a multiple of this many bytes, a power of two. Zero or less
      means 128.
    rank : The rank whose shard of the state to create.
    nranks : How many ranks share the state.
    use_global_beta_pow : Whether all parameters share one pair of beta powers. Otherwise each has
      its own, which stands still on steps where it has no gradient.
  output : &init_outputs
    Tensor(fp32_fused_param), Tensor(fp32_fused_grad), Tensor(fp16_fused_param),
    Tensor(fp16_fused_grad), Tensor(moment1), Tensor(moment2), Tensor(beta1_pow), Tensor(beta2_pow),
    Tensor(fused_param_offsets), Tensor(fp32_shard_fused_param_offsets),
    Tensor(fp16_shard_fused_param_offsets), Tensor(param_info), Tensor(param_order),
    Tensor[](param_out){param.size()}, Tensor[](master_param_out){param.size()},
    Tensor[](grad_out){grad.size()}, Tensor(global_scale), Tensor(step)
  infer_meta :
    func : LambInitInferMeta
    param : [param, grad, apply_weight_decay, alignment, rank, nranks, use_global_beta_pow, 'false']
    checks : &init_checks
      - 0 <= beta1 < 1
      - 0 <= beta2 < 1
      - 0 <= rank < nranks
      - len(grad) == len(param)
    outputs : &init_results
      param_info : int32[8]
      param_order : int32[len(param)]
      global_scale : float32[1]
      step : int64[1]
  kernel : &init_kernel
    func : distributed_fused_lamb_init
    data_type : param
    dtypes : float32, float16, bfloat16
    devices : cpu, gpu
    host : fused_param_offsets, fp32_shard_fused_param_offsets, fp16_shard_fused_param_offsets,
      param_info, param_order
  data_transform :
    skip_transform : param, grad
  optional : grad, fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad
  inplace : (param -> param_out), (grad -> grad_out)
  traits : pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait, paddle_ext::OptimizerTrait
  python :
    name : distributed_fused_lamb_init
  legacy_names : camel_case

- op : sharded_gradients_init_
  doc : |
    Create the state of `distributed_fused_lamb_init`, with buffers for only a shard of the gradients.

    It takes that op's arguments, with None for `grad`. A step on this state has `phase="sharded"`.
  args : *init_args
  output : *init_outputs
  infer_meta :
    func : LambInitInferMeta
    param : [param, grad, apply_weight_decay, alignment, rank, nranks, use_global_beta_pow, 'true']
    checks : *init_checks
    outputs : *init_results
  kernel : *init_kernel
  data_transform :
    skip_transform : param, grad
  optional : grad, fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad
  inplace : (param -> param_out), (grad -> grad_out)
  traits : pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait, paddle_ext::OptimizerTrait
  python :
    name : sharded_gradients_init

- op : distributed_fused_lamb_
  doc : |
    Take one LAMB step, in place, on the state from `distributed_fused_lamb_init`.

    Gradients are reduced over the ranks, each rank updates its shard, and all receive the new
    parameters. If any gradient is not finite, `found_inf` is set on every rank and the parameters
    and the state stay as they were. They also do if the ranks differ in their rate, their settings
    or a sample of their weights, and then every rank raises.
    When accumulating, only every `acc_steps`-th call updates; the others report `stop_update`.
  args : (Tensor[] param, Tensor[] grad, Tensor fp32_fused_param, Tensor fp32_fused_grad,
    Tensor fp16_fused_param, Tensor fp16_fused_grad, Tensor moment1, Tensor moment2,
    Tensor beta1_pow, Tensor beta2_pow, Tensor fused_param_offsets,
    Tensor fp32_shard_fused_param_offsets, Tensor fp16_shard_fused_param_offsets, Tensor param_info,
    Tensor param_order, Tensor learning_rate, Tensor global_scale, Tensor step,
    Tensor fp32_acc_fused_grad, Tensor fp16_acc_fused_grad, Tensor acc_step, Tensor acc_has_grad,
    Tensor skip_update, Tensor grad_norm, Tensor skipped_steps,
    float beta1 = 0.9f, float beta2 = 0.999f, float epsilon = 1.0e-6f,
    float max_global_grad_norm = -1.0f, float weight_decay = 0.01f,
    bool clip_after_allreduce = true, int[] ring_ids = {0}, int acc_steps = 1,
    bool use_master_param_norm = true, bool use_master_acc_grad = true,
    bool is_grad_scaled_by_nranks = true, int rank = 0, int nranks = 1,
    bool use_hierarchical_allreduce = false, float[] lr_ratios = {}, float[] weight_decays = {},
    bool adopt_grad = false)
  arg_docs :
    param : The parameters given to the init op, in the same order. One that is no longer a view of
      the flat buffer is copied in and made a view again.
    grad : Their gradients. A parameter whose gradient is unallocated, None or of shape [0] on every
      rank is left alone. On several ranks, views are left holding the mean over ranks.
    fp16_fused_grad : The init op's, or float32 zeros of its shape. With those, a half parameter may
      have a float32 gradient, which is reduced and applied without rounding.
    learning_rate : One float32.
    global_scale : The loss scale, which the gradients are divided by.
    fp32_acc_fused_grad : When accumulating, float32 zeros shaped like `fp32_fused_grad`.
    fp16_acc_fused_grad : When accumulating, zeros shaped like `fp16_fused_grad`.
    acc_step : When accumulating, one int64 that counts the calls from 0. Keep it on the CPU, or
      every call waits for the GPU.
    acc_has_grad : When accumulating, one bool for each parameter.
    skip_update : One bool. If true on any rank, the step is skipped like a non-finite one.
    grad_norm : One float32, which receives the global norm of the reduced gradients.
    skipped_steps : Two int64, which count skipped steps in all and in a row. A long row warns.
    beta1 : Decay rate of the first moment.
    beta2 : Decay rate of the second moment.
    epsilon : Added to the root of the second moment.
    max_global_grad_norm : Gradients are scaled down to this global norm. Off unless positive.
    weight_decay : Decay of the parameters that the init op marked for it.
    clip_after_allreduce : Whether to clip the reduced gradient, or each rank's own.
    ring_ids : Ids of process groups. The first has all ranks. To shard within nodes, the second is
      this rank's node (-1 if it is alone there), and the third, for a hierarchical reduction, is
      the ranks with the same place in their nodes.
    acc_steps : How many calls' gradients are summed for each update.
    use_master_param_norm : Whether a half parameter's norm is its master's or its own.
    use_master_acc_grad : Whether `fp16_acc_fused_grad` is float32, or half like the gradients.
    is_grad_scaled_by_nranks : Whether each rank has divided its gradients by `nranks` already, so
      that they are summed and not averaged.
    rank : This process's rank in the first group.
    nranks : The size of the first group.
    use_hierarchical_allreduce : Whether to reduce within each node, and then only shards across.
    lr_ratios : A multiplier of the learning rate for each parameter. By default all are 1.
    weight_decays : A decay for each parameter, in place of `weight_decay` and the init op's marks.
    adopt_grad : Whether a gradient outside the flat buffer is made a view of it, which pays off when
      the next gradient is written to the same tensor. Otherwise it stays as it is.
  output :
    Tensor(fp32_fused_param_out), Tensor(fp16_fused_param_out), Tensor(moment1_out),
    Tensor(moment2_out), Tensor(beta1_pow_out), Tensor(beta2_pow_out),
    Tensor[](param_out){param.size()}, Tensor[](grad_out){grad.size()}, Tensor(found_inf),
    Tensor(step), Tensor(fp32_acc_fused_grad), Tensor(fp16_acc_fused_grad), Tensor(acc_step),
    Tensor(stop_update), Tensor(acc_has_grad), Tensor(grad_norm), Tensor(skipped_steps)
  infer_meta :
    func : LambInferMeta
    param : [param, grad, lr_ratios, weight_decays]
    checks : &lamb_checks
      - 0 <= beta1 < 1
      - 0 <= beta2 < 1
      - 0 <= epsilon < inf
      - -inf <= max_global_grad_norm <= inf
      - -inf < weight_decay < inf
      - 0 <= rank < nranks
      - acc_steps >= 1
      - len(grad) == len(param)
      - numel(param_order) == len(param)
      - numel(param_info) == 8
      - dtype(moment2) == dtype(beta1_pow) == dtype(beta2_pow) == float32
      - shape(moment2) == shape(moment1)
      - shape(beta2_pow) == shape(beta1_pow)
      - dtype(learning_rate) == dtype(global_scale) == float32
      - numel(learning_rate) == numel(global_scale) == 1
      - dtype(step) == int64
      - numel(step) == 1
      - dtype(acc_step) == int64
      - numel(acc_step) == 1
      - dtype(acc_has_grad) == bool
      - dtype(skip_update) == bool
      - numel(skip_update) == 1
      - dtype(grad_norm) == float32
      - numel(grad_norm) == 1
      - dtype(skipped_steps) == int64
      - numel(skipped_steps) == 2
    outputs : &lamb_results
      found_inf : bool[1]
      stop_update : bool[1]
  kernel :
    func : distributed_fused_lamb
    data_type : moment1
    dtypes : float32
    devices : cpu, gpu
    host : &lamb_host
      fused_param_offsets, fp32_shard_fused_param_offsets, fp16_shard_fused_param_offsets,
      param_info, param_order, acc_step, stop_update
  data_transform :
    skip_transform : param, grad
  optional :
    fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad,
    fp32_acc_fused_grad, fp16_acc_fused_grad, acc_step, acc_has_grad, skip_update, grad_norm,
    skipped_steps
  inplace :
    (fp32_fused_param -> fp32_fused_param_out), (fp16_fused_param -> fp16_fused_param_out),
    (moment1 -> moment1_out), (moment2 -> moment2_out), (beta1_pow -> beta1_pow_out),
    (beta2_pow -> beta2_pow_out), (param -> param_out), (grad -> grad_out), (step -> step),
    (fp32_acc_fused_grad -> fp32_acc_fused_grad), (fp16_acc_fused_grad -> fp16_acc_fused_grad),
    (acc_step -> acc_step), (acc_has_grad -> acc_has_grad), (grad_norm -> grad_norm),
    (skipped_steps -> skipped_steps)
  intermediate :
    fp32_fused_param_out, fp16_fused_param_out, moment1_out, moment2_out,
    beta1_pow_out, beta2_pow_out, param_out, grad_out, acc_has_grad, grad_norm, skipped_steps
  traits : &lamb_traits
    pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait, paddle_ext::CollectiveTrait,
    paddle_ext::OptimizerTrait
  python :
    name : distributed_fused_lamb
    positional : param, grad
  legacy_names : camel_case

- op : distributed_fused_adamw_
  doc : |
    Take one AdamW step, in place, on the state from `distributed_fused_lamb_init`.

    It reduces, checks and accumulates as `distributed_fused_lamb` does, and the arguments that are
    not described here are that op's. It can also update one part of a model, whose replicas are the
    ranks of `ring_ids`. Norms and the check for overflow then span all parts.
  args : &step_args (Tensor[] param, Tensor[] grad, Tensor fp32_fused_param, Tensor fp32_fused_grad,
    Tensor fp16_fused_param, Tensor fp16_fused_grad, Tensor moment1, Tensor moment2,
    Tensor beta1_pow, Tensor beta2_pow, Tensor fused_param_offsets,
    Tensor fp32_shard_fused_param_offsets, Tensor fp16_shard_fused_param_offsets, Tensor param_info,
    Tensor param_order, Tensor learning_rate, Tensor global_scale, Tensor step,
    Tensor fp32_acc_fused_grad, Tensor fp16_acc_fused_grad, Tensor acc_step, Tensor acc_has_grad,
    Tensor skip_update, Tensor grad_norm, Tensor skipped_steps, Tensor moment2_max,
    float beta1 = 0.9f, float beta2 = 0.999f, float epsilon = 1.0e-8f,
    float max_global_grad_norm = -1.0f, float weight_decay = 0.01f,
    bool clip_after_allreduce = true, int[] ring_ids = {0}, int acc_steps = 1,
    bool use_master_param_norm = true, bool use_master_acc_grad = true,
    bool is_grad_scaled_by_nranks = true, int rank = 0, int nranks = 1,
    bool use_hierarchical_allreduce = false, float[] lr_ratios = {}, float[] weight_decays = {},
    bool adopt_grad = false, float[] beta1s = {}, float[] beta2s = {}, float[] epsilons = {},
    float max_tensor_grad_norm = -1.0f, float[] grad_bounds = {}, int[] need_clip = {},
    int part_group_id = -1, int[] model_params = {}, int[] copies = {}, str phase = "")
  arg_docs :
    moment2_max : For AMSGrad, float32 zeros shaped like `moment2`.
    beta1s : A value for each parameter, in place of `beta1`. Each needs beta powers of its own.
    beta2s : The same for `beta2`.
    epsilons : A value for each parameter, in place of `epsilon`.
    max_tensor_grad_norm : Each parameter's gradient is scaled down to this norm. Off unless
      positive. It excludes `max_global_grad_norm`.
    grad_bounds : The least and the greatest value, to which the reduced gradients are clipped.
    need_clip : 1 or 0 for each parameter. With 0 its gradient is not clipped, and is left out of
      the norm that `max_global_grad_norm` limits.
    part_group_id : The id of a process group with one rank from each part, or -1 if there is no
      other part.
    model_params : For each parameter of the whole model, the index in `param` of this rank's piece
      of it, or -1. By default every part has a piece of each, in order.
    copies : The indices in `param` of the pieces that an earlier part holds too. The gradient's
      norm leaves them out.
    phase : Cuts a step in two, so that it can span several states. "measure" reduces the gradients
      and writes their norm to `grad_norm`. "update" finishes the step with the norm that it finds
      there, and must not follow a call that reported `stop_update`. Three more values leave the
      reduction to the caller. "collect" stops just before it, and "reduced" goes on just after it.
      "sharded" takes a whole step from gradient buffers that hold this rank's shard of the mean,
      and asks of `grad` only which items are given.
  output : &step_outputs
    Tensor(fp32_fused_param_out), Tensor(fp16_fused_param_out), Tensor(moment1_out),
    Tensor(moment2_out), Tensor(beta1_pow_out), Tensor(beta2_pow_out),
    Tensor[](param_out){param.size()}, Tensor[](grad_out){grad.size()}, Tensor(found_inf),
    Tensor(step), Tensor(fp32_acc_fused_grad), Tensor(fp16_acc_fused_grad), Tensor(acc_step),
    Tensor(stop_update), Tensor(acc_has_grad), Tensor(grad_norm), Tensor(skipped_steps),
    Tensor(moment2_max)
  infer_meta : &step_infer_meta
    func : StepInferMeta
    param : [param, grad, lr_ratios, weight_decays, beta1s, beta2s, epsilons, max_global_grad_norm,
      max_tensor_grad_norm, grad_bounds, need_clip]
    checks : *lamb_checks
    outputs : *lamb_results
  kernel :
    func : optimizer_step
    param : [param, grad, fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad,
      moment1, moment2, beta1_pow, beta2_pow, fused_param_offsets, fp32_shard_fused_param_offsets,
      fp16_shard_fused_param_offsets, param_info, param_order, learning_rate, global_scale, step,
      fp32_acc_fused_grad, fp16_acc_fused_grad, acc_step, acc_has_grad, skip_update, grad_norm,
      skipped_steps, moment2_max, beta1, beta2, epsilon, max_global_grad_norm, weight_decay,
      clip_after_allreduce, ring_ids, acc_steps, use_master_param_norm, use_master_acc_grad,
      is_grad_scaled_by_nranks, rank, nranks, use_hierarchical_allreduce, lr_ratios, weight_decays,
      adopt_grad, beta1s, beta2s, epsilons, max_tensor_grad_norm, grad_bounds, need_clip,
      part_group_id, model_params, copies, phase, '"AdamW"']
    data_type : moment1
    dtypes : float32
    devices : cpu, gpu
    host : *lamb_host
  data_transform :
    skip_transform : param, grad
  optional : &step_optional
    fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad,
    fp32_acc_fused_grad, fp16_acc_fused_grad, acc_step, acc_has_grad, skip_update, grad_norm,
    skipped_steps, moment2_max
  inplace : &step_inplace
    (fp32_fused_param -> fp32_fused_param_out), (fp16_fused_param -> fp16_fused_param_out),
    (moment1 -> moment1_out), (moment2 -> moment2_out), (beta1_pow -> beta1_pow_out),
    (beta2_pow -> beta2_pow_out), (param -> param_out), (grad -> grad_out), (step -> step),
    (fp32_acc_fused_grad -> fp32_acc_fused_grad), (fp16_acc_fused_grad -> fp16_acc_fused_grad),
    (acc_step -> acc_step), (acc_has_grad -> acc_has_grad), (grad_norm -> grad_norm),
    (skipped_steps -> skipped_steps), (moment2_max -> moment2_max)
  intermediate : &step_intermediate
    fp32_fused_param_out, fp16_fused_param_out, moment1_out, moment2_out,
    beta1_pow_out, beta2_pow_out, param_out, grad_out, acc_has_grad, grad_norm, skipped_steps,
    moment2_max
  traits : *lamb_traits
  python :
    name : distributed_fused_adamw
    positional : param, grad
  legacy_names : camel_case

- op : distributed_fused_lamb_extended_
  doc : |
    Take the step of `distributed_fused_lamb`, with the arguments of `distributed_fused_adamw`.

    They add the other kinds of clip, and parts of a model. LAMB has no `moment2_max`.
  args : *step_args
  output : *step_outputs
  infer_meta : *step_infer_meta
  kernel :
    func : optimizer_step
    param : [param, grad, fp32_fused_param, fp32_fused_grad, fp16_fused_param, fp16_fused_grad,
      moment1, moment2, beta1_pow, beta2_pow, fused_param_offsets, fp32_shard_fused_param_offsets,
      fp16_shard_fused_param_offsets, param_info, param_order, learning_rate, global_scale, step,
      fp32_acc_fused_grad, fp16_acc_fused_grad, acc_step, acc_has_grad, skip_update, grad_norm,
      skipped_steps, moment2_max, beta1, beta2, epsilon, max_global_grad_norm, weight_decay,
      clip_after_allreduce, ring_ids, acc_steps, use_master_param_norm, use_master_acc_grad,
      is_grad_scaled_by_nranks, rank, nranks, use_hierarchical_allreduce, lr_ratios, weight_decays,
      adopt_grad, beta1s, beta2s, epsilons, max_tensor_grad_norm, grad_bounds, need_clip,
      part_group_id, model_params, copies, phase, '"LAMB"']
    data_type : moment1
    dtypes : float32
    devices : cpu, gpu
    host : *lamb_host
  data_transform :
    skip_transform : param, grad
  optional : *step_optional
  inplace : *step_inplace
  intermediate : *step_intermediate
  traits : *lamb_traits
  python :
    name : distributed_fused_lamb_extended
    positional : param, grad
  legacy_names : camel_case

- op : broadcast_parameters_
  doc : |
    Check that all ranks of a group built the same model, then give them the first rank's values.

    If the ranks differ, every one of them raises, and no parameter changes.
  args : (Tensor[] param, str[] roles, str[] settings, int group_id = 0)
  arg_docs :
    param : The parameters.
    roles : For each parameter, what else the ranks must agree on besides its shape and dtype.
    settings : Further facts that the ranks must agree on.
    group_id : The id of the process group.
  output : Tensor[](param_out){param.size()}
  infer_meta :
    checks :
      - len(roles) == len(param)
  kernel :
    func : broadcast_parameters
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  data_transform :
    skip_transform : param
  inplace : (param -> param_out)
  intermediate : param_out
  traits : pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait, paddle_ext::CollectiveTrait,
    paddle_ext::OptimizerTrait

- op : buffer_tail
  doc : |
    A view of the last elements of a flat buffer, which keeps all of the buffer alive.

    `distributed_fused_lamb` takes such a tail in place of its buffer. A static graph keeps only
    tails, because Paddle saves every persistent tensor, and loading a whole buffer would overwrite
    the parameters that were loaded just before.
  args : (Tensor buffer, int64_t size)
  output : Tensor(tail)
  infer_meta :
    checks :
      - ndim(buffer) == 1
      - 0 <= size <= numel(buffer)
    outputs :
      tail : dtype(buffer)[size]
  kernel :
    func : buffer_tail
    dtypes : float32, float16, bfloat16
    devices : cpu, gpu
  traits : paddle::dialect::ForwardOnlyTrait
  tags : pure

- op : product
  doc : |
    Compute `matmul(x, y) + bias` on the CPU, with the fastest library in Paddle's wheel.

    `paddle_ext.to_static` runs a model's products with it. It has no second derivative.
  args : (Tensor x, Tensor y, Tensor bias, bool transpose_x = false, bool transpose_y = false)
  arg_docs :
    x : One matrix or a stack of them. Its leading axes broadcast with those of `y`.
    bias : One number for each column of the result.
  output : Tensor(out)
  infer_meta :
    checks :
      - ndim(x) >= 2
      - ndim(y) >= 2
      - dtype(y) == dtype(x)
      - dtype(bias) == dtype(x)
      - (shape(x)[-2] if transpose_x else shape(x)[-1])
        == (shape(y)[-1] if transpose_y else shape(y)[-2])
      - shape(bias) == [shape(y)[-2] if transpose_y else shape(y)[-1]]
    outputs :
      out : dtype(x)[broadcast(shape(x)[:-2], shape(y)[:-2]),
        shape(x)[-1] if transpose_x else shape(x)[-2],
        shape(y)[-2] if transpose_y else shape(y)[-1]]
  kernel :
    func : product
    data_type : x
  optional : bias
  backward : product_grad
  tags : pure

- backward_op : product_grad
  forward : product (Tensor x, Tensor y, Tensor bias, bool transpose_x, bool transpose_y)
    -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor bias, Tensor out_grad, bool transpose_x, bool transpose_y)
  output : Tensor(x_grad), Tensor(y_grad), Tensor(bias_grad)
  infer_meta :
    checks :
      - shape(out_grad) == [broadcast(shape(x)[:-2], shape(y)[:-2]),
        shape(x)[-1] if transpose_x else shape(x)[-2],
        shape(y)[-2] if transpose_y else shape(y)[-1]]
      - dtype(out_grad) == dtype(x)
    outputs :
      x_grad : like(x)
      y_grad : like(y)
      bias_grad : like(bias)
  kernel :
    func : product_grad
    data_type : x
  optional : bias, x_grad, y_grad, bias_grad
  no_need_buffer : bias

- op : linear_cross_entropy
  doc : |
    Compute the cross-entropy of each row of `x @ weight + bias`, a chunk of rows at a time.

    `paddle_ext.linear_cross_entropy` calls it, and describes the other arguments.
  args : (Tensor x, Tensor weight, Tensor label, Tensor bias, bool transpose_weight = false,
    int64_t ignore_index = -100, double label_smoothing = 0.0,
    double floor = -std::numeric_limits<double>::infinity(), bool prepare_x = false,
    bool prepare_weight = false)
  arg_docs :
    label : A class for each row of `x`, in any shape. The loss has that shape.
    floor : The least that a label's logit counts as, after the largest of its row is subtracted.
    prepare_x : Whether to start on the gradient of `x`, so that the backward op need not compute
      the logits again.
    prepare_weight : The same for `weight` and `bias`.
  output : Tensor(loss), Tensor(prepared_x), Tensor(prepared_weight), Tensor(prepared_bias)
  infer_meta :
    func : LinearCrossEntropyInferMeta
    param : [x, weight, label, bias, transpose_weight, prepare_x, prepare_weight]
    checks :
      - ndim(x) >= 1
      - ndim(weight) == 2
      - dtype(weight) == dtype(x)
      - dtype(bias) == dtype(x)
      - 0 < shape(x)[-1] == (shape(weight)[1] if transpose_weight else shape(weight)[0])
      - shape(bias) == [shape(weight)[0] if transpose_weight else shape(weight)[1]]
      - numel(label) == numel(shape(x)[:-1])
      - 0 <= label_smoothing <= 1
      - floor <= 0
  kernel :
    func : linear_cross_entropy
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : bias, prepared_x, prepared_weight, prepared_bias
  intermediate : prepared_x, prepared_weight, prepared_bias
  backward : linear_cross_entropy_grad
  amp : half(x, weight, bias)
  tags : pure

- backward_op : linear_cross_entropy_grad
  forward : linear_cross_entropy (Tensor x, Tensor weight, Tensor label, Tensor bias,
    bool transpose_weight, int64_t ignore_index, double label_smoothing, double floor,
    bool prepare_x, bool prepare_weight)
    -> Tensor(loss), Tensor(prepared_x), Tensor(prepared_weight), Tensor(prepared_bias)
  args : (Tensor x, Tensor weight, Tensor label, Tensor bias, Tensor prepared_x,
    Tensor prepared_weight, Tensor prepared_bias, Tensor loss_grad, bool transpose_weight,
    int64_t ignore_index, double label_smoothing, double floor)
  output : Tensor(x_grad), Tensor(weight_grad), Tensor(bias_grad)
  infer_meta :
    checks :
      - shape(loss_grad) == shape(label)
    outputs :
      x_grad : like(x)
      weight_grad : like(weight)
      bias_grad : like(bias)
  kernel :
    func : linear_cross_entropy_grad
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : bias, prepared_x, prepared_weight, prepared_bias, x_grad, weight_grad, bias_grad

- op : logits_summary
  doc : |
    Summarize each row of `x @ weight + bias`, for a `weight` that has only some of the classes.

    The partitioner builds `linear_cross_entropy` over a sharded vocabulary from it. A summary has
    four numbers: the log of the sum of the exponentials, the label's logit if it is among these,
    the sum, and the largest, which passes no gradient on. All are 0 for an ignored label.
  args : (Tensor x, Tensor weight, Tensor label, Tensor bias, bool transpose_weight = false,
    int64_t ignore_index = -100, int64_t classes_before = 0, int64_t classes_after = 0)
  arg_docs :
    classes_before : How many classes come before those of `weight`.
    classes_after : How many follow them.
  output : Tensor(summary)
  infer_meta :
    func : LogitsSummaryInferMeta
    param : [x, label]
    checks :
      - ndim(x) >= 1
      - ndim(weight) == 2
      - numel(weight) != 0
      - dtype(weight) == dtype(x)
      - dtype(bias) == dtype(x)
      - dtype(label) in [int32, int64]
      - shape(x)[-1] == (shape(weight)[1] if transpose_weight else shape(weight)[0])
      - shape(bias) == [shape(weight)[0] if transpose_weight else shape(weight)[1]]
      - numel(label) == numel(shape(x)[:-1])
      - classes_before >= 0
      - classes_after >= 0
  kernel :
    func : logits_summary
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : bias
  backward : logits_summary_grad
  tags : pure

- backward_op : logits_summary_grad
  forward : logits_summary (Tensor x, Tensor weight, Tensor label, Tensor bias,
    bool transpose_weight, int64_t ignore_index, int64_t classes_before, int64_t classes_after)
    -> Tensor(summary)
  args : (Tensor x, Tensor weight, Tensor label, Tensor bias, Tensor summary, Tensor summary_grad,
    bool transpose_weight, int64_t ignore_index, int64_t classes_before, int64_t classes_after)
  output : Tensor(x_grad), Tensor(weight_grad), Tensor(bias_grad)
  infer_meta :
    checks :
      - shape(summary_grad) == shape(summary)
      - dtype(summary_grad) == dtype(summary)
    outputs :
      x_grad : like(x)
      weight_grad : like(weight)
      bias_grad : like(bias)
  kernel :
    func : logits_summary_grad
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : bias, x_grad, weight_grad, bias_grad

- op : layer_norm
  doc : |
    Compute `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the trailing axes of `x`.

    The variance is the biased one. The arithmetic is in float32, or float64 for float64, and the
    result is rounded once, to the dtype of `x`.
  args : (Tensor x, Tensor scale, Tensor bias, double epsilon = 1.0e-5, int begin_norm_axis = -1)
  arg_docs :
    scale : Shaped like the normalized axes, or flat. It is float64 if `x` is, and otherwise any of
      float32, float16 and bfloat16.
    bias : Likewise.
    epsilon : Added to the variance.
    begin_norm_axis : The first of the normalized axes.
  output : Tensor(out)
  infer_meta :
    func : CheckLayerNorm
    param : [x, scale, bias, begin_norm_axis]
    checks :
      - 0 <= epsilon < inf
    outputs :
      out : like(x)
  kernel :
    func : layer_norm
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : scale, bias
  backward : layer_norm_grad
  tags : pure
  sharding : x(*rows:begin_norm_axis, *_) -> out(*rows, *_)

- backward_op : layer_norm_grad
  forward : layer_norm (Tensor x, Tensor scale, Tensor bias, double epsilon, int begin_norm_axis)
    -> Tensor(out)
  args : (Tensor x, Tensor scale, Tensor bias, Tensor out_grad, double epsilon, int begin_norm_axis)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad)
  infer_meta :
    func : CheckLayerNorm
    param : [x, scale, bias, begin_norm_axis]
    checks :
      - shape(out_grad) == shape(x)
      - dtype(out_grad) == dtype(x)
    outputs :
      x_grad : like(x)
      scale_grad : like(scale)
      bias_grad : like(bias)
  kernel :
    func : layer_norm_grad
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : scale, bias, x_grad, scale_grad, bias_grad
  sharding : x(*rows:begin_norm_axis, *_), out_grad(*rows, *_)
    -> x_grad(*rows, *_), scale_grad(*_), bias_grad(*_); sum(rows)

- op : rms_norm
  doc : |
    Compute `x / sqrt(mean(x * x) + epsilon) * scale` over the trailing axes of `x`.

    The arithmetic is in float32, or float64 for float64, and the result is rounded once, to the
    dtype of `x`.
  args : (Tensor x, Tensor scale, double epsilon = 1.0e-6, int begin_norm_axis = -1)
  arg_docs :
    scale : Shaped like the normalized axes, or flat. It is float64 if `x` is, and otherwise any of
      float32, float16 and bfloat16.
    epsilon : Added to the mean square.
    begin_norm_axis : The first of the normalized axes.
  output : Tensor(out)
  infer_meta :
    func : CheckRmsNorm
    param : [x, scale, begin_norm_axis]
    checks :
      - 0 <= epsilon < inf
    outputs :
      out : like(x)
  kernel :
    func : rms_norm
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : scale
  backward : rms_norm_grad
  tags : pure
  sharding : x(*rows:begin_norm_axis, *_) -> out(*rows, *_)

- backward_op : rms_norm_grad
  forward : rms_norm (Tensor x, Tensor scale, double epsilon, int begin_norm_axis) -> Tensor(out)
  args : (Tensor x, Tensor scale, Tensor out_grad, double epsilon, int begin_norm_axis)
  output : Tensor(x_grad), Tensor(scale_grad)
  infer_meta :
    func : CheckRmsNorm
    param : [x, scale, begin_norm_axis]
    checks :
      - shape(out_grad) == shape(x)
      - dtype(out_grad) == dtype(x)
    outputs :
      x_grad : like(x)
      scale_grad : like(scale)
  kernel :
    func : rms_norm_grad
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  optional : scale, x_grad, scale_grad
  sharding : x(*rows:begin_norm_axis, *_), out_grad(*rows, *_)
    -> x_grad(*rows, *_), scale_grad(*_); sum(rows)

- op : attention
  doc : |
    Compute `softmax(scale * q @ k.T + mask) @ v` for each head, without holding the scores.

    `paddle_ext.attention` and the fusion build this op. The arithmetic is in float32.
  args : (Tensor q, Tensor k, Tensor v, Tensor mask, Tensor kept, float scale = 1.0f,
    bool causal = false, float masked_score = -std::numeric_limits<float>::infinity(),
    float keep = 1.0f, int[] head_axes = {2, 2, 2, 2}, bool is_test = false)
  arg_docs :
    k : It may have fewer heads than `q`. Consecutive heads of `q` then share one.
    mask : It broadcasts to [batch, heads, queries, keys], and gets no gradient. One of float32 is
      added. Where one of bool is false, the score is replaced with `masked_score`.
    kept : What `attention_dropout` drew.
    causal : Whether `masked_score` is added where the key's index exceeds the query's.
    keep : What the weights that survive the dropout are divided by.
    head_axes : For each of `q`, `k`, `v` and the result, 2 if it is [batch, length, heads, size],
      or 1 if it is [batch, heads, length, size].
    is_test : It turns the dropout off. Paddle sets it when it makes a program for inference.
  output : Tensor(out)
  infer_meta :
    func : AttentionInferMeta
    param : [q, k, v, mask, kept, head_axes]
    checks :
      - dtype(q) == dtype(k) == dtype(v)
      - dtype(kept) == uint8
      - shape(q)[-1] != 0
      - 0 <= keep <= 1
  kernel :
    func : attention
    data_type : q
    dtypes : float32, float16, bfloat16
  optional : mask, kept
  backward : attention_grad
  tags : pure
  amp : half(q, k, v)

- backward_op : attention_grad
  forward : attention (Tensor q, Tensor k, Tensor v, Tensor mask, Tensor kept, float scale,
    bool causal, float masked_score, float keep, int[] head_axes, bool is_test) -> Tensor(out)
  args : (Tensor q, Tensor k, Tensor v, Tensor mask, Tensor kept, Tensor out_grad, float scale,
    bool causal, float masked_score, float keep, int[] head_axes, bool is_test)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad)
  infer_meta :
    func : CheckAttentionGrad
    param : [q, k, v, mask, kept, out_grad, head_axes]
    checks :
      - dtype(q) == dtype(k) == dtype(v) == dtype(out_grad)
    outputs :
      q_grad : like(q)
      k_grad : like(k)
      v_grad : like(v)
  kernel :
    func : attention_grad
    data_type : q
    dtypes : float32, float16, bfloat16
  optional : mask, kept, q_grad, k_grad, v_grad

- op : attention_dropout
  doc : |
    Draw the mask that Paddle's dropout would draw for an attention's weights, at one bit each.

    The result is [batch, heads, queries, (keys + 7) // 8]. Only the shapes of `q` and `k` are read.
  args : (Tensor q, Tensor k, Tensor seed_tensor, float rate = 0.5f,
    int[] head_axes = {2, 2, 2, 2}, bool is_test = false)
  arg_docs :
    seed_tensor : One int32. Unless it is absent or 0, Paddle's generator is left alone.
    head_axes : As for `attention`.
    is_test : Nothing is drawn then, and all bits are 0.
  output : Tensor(kept)
  infer_meta :
    func : AttentionDropoutInferMeta
    param : [q, k, head_axes]
    checks :
      - 0 <= rate <= 1
      - dtype(seed_tensor) == int32
      - numel(seed_tensor) == 1
  kernel :
    func : attention_dropout
    data_type : q
    dtypes : float32, float16, bfloat16
  optional : seed_tensor
  no_need_buffer : q, k
  traits : paddle::dialect::ForwardOnlyTrait
  tags : random

# What the fusions build between the products. A formula is also the pattern that finds it.

- op : gelu
  doc : Compute the exact GELU.
  args : (Tensor x)
  output : Tensor(out)
  compute : out = 0.5 * x * (1 + erf(x / sqrt(2)))

- op : gelu_tanh
  doc : Compute the approximate GELU.
  args : (Tensor x)
  output : Tensor(out)
  compute : out = 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))

- op : swiglu
  doc : Compute `silu(gate) * value`.
  args : (Tensor gate, Tensor value)
  output : Tensor(out)
  compute : out = gate * sigmoid(gate) * value

- op : swiglu_packed
  doc : Compute `swiglu` of the two halves of the last axis.
  args : (Tensor x)
  output : Tensor(out)
  compute : |
    gate, value = split(x)
    out = gate * sigmoid(gate) * value

- op : rotary
  doc : Apply a rotary embedding that pairs the two halves of the last axis.
  args : (Tensor x, Tensor cosine, Tensor sine)
  output : Tensor(out)
  compute : |
    first, second = split(x)
    out = x * cosine + concat(-second, first) * sine

- op : rotary_halves
  doc : As `rotary`, with tables that have one column for each pair.
  args : (Tensor x, Tensor cosine, Tensor sine)
  output : Tensor(out)
  compute : |
    first, second = split(x)
    out = concat(first * cosine - second * sine, second * cosine + first * sine)

- op : rotary_interleaved
  doc : Apply a rotary embedding that pairs each even column of `x` with the next.
  args : (Tensor x, Tensor cosine, Tensor sine, bool transposed = false)
  arg_docs :
    cosine : It has a column for each of `x`, or for each pair, and its other axes broadcast to those
      of `x`. Like `sine`, it gets no gradient.
    transposed : Whether to apply the transposed rotation, which gives the gradient.
  output : Tensor(out)
  infer_meta :
    checks :
      - ndim(x) >= 1
      - ndim(cosine) >= 1
      - shape(x)[-1] % 2 == 0
      - shape(sine) == shape(cosine)
      - dtype(x) == dtype(cosine) == dtype(sine)
    outputs :
      out : like(x)
  kernel :
    func : rotary_interleaved
    data_type : x
  backward : rotary_interleaved_grad
  tags : pure
  sharding : x(*rows, _), cosine(*rows, _), sine(*rows, _) -> out(*rows, _)

- backward_op : rotary_interleaved_grad
  forward : rotary_interleaved (Tensor x, Tensor cosine, Tensor sine, bool transposed) -> Tensor(out)
  args : (Tensor cosine, Tensor sine, Tensor out_grad, bool transposed)
  output : Tensor(x_grad)
  infer_meta :
    outputs :
      x_grad : like(out_grad)
  kernel :
    func : rotary_interleaved_grad
    data_type : out_grad
  sharding : cosine(*rows, _), sine(*rows, _), out_grad(*rows, _) -> x_grad(*rows, _)

- op : draw_dropout
  doc : |
    Draw the mask that Paddle's dropout would draw for `x`, in the form that `pack_mask` gives.

    Only the shape of `x` is read.
  args : (Tensor x, float rate = 0.5f)
  output : Tensor(bits)
  infer_meta :
    checks :
      - 0 <= rate <= 1
    outputs :
      bits : uint8[(numel(x) + 7) // 8]
  kernel :
    func : draw_dropout
  no_need_buffer : x
  traits : paddle::dialect::ForwardOnlyTrait
  tags : random

- op : dropout_add
  doc : Apply the mask that `draw_dropout` drew to `x`, and add `residual`.
  args : (Tensor x, Tensor bits, Tensor residual, float keep = 1.0f)
  arg_docs :
    keep : What the surviving elements are divided by.
  output : Tensor(out)
  infer_meta :
    checks :
      - 0 < keep <= 1
      - dtype(bits) == uint8
      - numel(bits) == (numel(x) + 7) // 8
      - dtype(residual) == dtype(x)
      - shape(residual) == shape(x)
    outputs :
      out : like(x)
  kernel :
    func : dropout_add
    data_type : x
  optional : residual
  backward : dropout_add_grad
  tags : pure

- backward_op : dropout_add_grad
  forward : dropout_add (Tensor x, Tensor bits, Tensor residual, float keep) -> Tensor(out)
  args : (Tensor bits, Tensor out_grad, float keep)
  output : Tensor(x_grad), Tensor(residual_grad)
  infer_meta :
    checks :
      - dtype(bits) == uint8
      - numel(bits) == (numel(out_grad) + 7) // 8
    outputs :
      x_grad : like(out_grad)
      residual_grad : like(out_grad)
  kernel :
    func : dropout_add_grad
    data_type : out_grad
  optional : x_grad, residual_grad

# The collectives, which paddle_ext.collectives documents. `group_id` is the id of a process group
# of `nranks` ranks. They have side effects: a rank that pruned one would leave its peers waiting.
# `mark` tells a gradient which call it belongs to, so that ranks can check that too.

- op : all_reduce_
  doc : Combine `x` over the ranks, in place, by a sum, mean, max or min.
  args : (Tensor x, str reduction, int group_id, int nranks)
  output : Tensor(out)
  infer_meta :
    func : CheckReduction
    param : [reduction]
  kernel :
    func : all_reduce
    dtypes : float32, float64, float16, bfloat16, int32, int64
    devices : cpu, gpu
  inplace : (x -> out)
  traits : pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait, paddle_ext::CollectiveTrait

- op : all_reduced
  doc : Combine `x` over the ranks into a new tensor.
  args : (Tensor x, str reduction, int group_id, int nranks)
  output : Tensor(out), Tensor(mark)
  infer_meta :
    func : CheckReduction
    param : [reduction]
    outputs :
      out : like(x)
      mark : int32[1]
  kernel :
    func : all_reduced
    dtypes : float32, float64, float16, bfloat16, int32, int64
    devices : cpu, gpu
    host : mark
  intermediate : mark
  backward : all_reduced_grad
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

- backward_op : all_reduced_grad
  forward : all_reduced (Tensor x, str reduction, int group_id, int nranks)
    -> Tensor(out), Tensor(mark)
  args : (Tensor mark, Tensor out_grad, str reduction, int group_id, int nranks)
  output : Tensor(x_grad)
  infer_meta :
    func : CheckDifferentiable
    param : [reduction]
    outputs :
      x_grad : like(out_grad)
  kernel :
    func : all_reduced_grad
    data_type : out_grad
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
    host : mark
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

- op : reduce_scatter
  doc : Combine `x` over the ranks, and keep this rank's equal part of `axis`.
  args : (Tensor x, int axis, str reduction, int group_id, int nranks)
  output : Tensor(out), Tensor(mark)
  infer_meta :
    func : ReduceScatterInferMeta
    param : [x, axis, reduction, nranks]
    checks :
      - nranks >= 1
    outputs :
      mark : int32[1]
  kernel :
    func : reduce_scatter
    dtypes : float32, float64, float16, bfloat16, int32, int64
    devices : cpu, gpu
    host : mark
  intermediate : mark
  backward : reduce_scatter_grad
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

- backward_op : reduce_scatter_grad
  forward : reduce_scatter (Tensor x, int axis, str reduction, int group_id, int nranks)
    -> Tensor(out), Tensor(mark)
  args : (Tensor mark, Tensor out_grad, int axis, str reduction, int group_id, int nranks)
  output : Tensor(x_grad)
  infer_meta :
    func : ReduceScatterGradInferMeta
    param : [out_grad, axis, reduction, nranks]
  kernel :
    func : reduce_scatter_grad
    data_type : out_grad
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
    host : mark
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

- op : all_gather
  doc : Join every rank's `x` along `axis`, in rank order.
  args : (Tensor x, int axis, int group_id, int nranks)
  output : Tensor(out), Tensor(mark)
  infer_meta :
    func : AllGatherInferMeta
    param : [x, axis, nranks]
    checks :
      - nranks >= 1
    outputs :
      mark : int32[1]
  kernel :
    func : all_gather
    dtypes : float32, float64, float16, bfloat16, int32, int64
    devices : cpu, gpu
    host : mark
  intermediate : mark
  backward : all_gather_grad
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

- backward_op : all_gather_grad
  forward : all_gather (Tensor x, int axis, int group_id, int nranks)
    -> Tensor(out), Tensor(mark)
  args : (Tensor x, Tensor mark, Tensor out_grad, int axis, int group_id, int nranks)
  output : Tensor(x_grad)
  infer_meta :
    func : CheckAllGatherGrad
    param : [x, out_grad, axis, nranks]
    outputs :
      x_grad : like(x)
  kernel :
    func : all_gather_grad
    data_type : out_grad
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
    host : mark
  no_need_buffer : x
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

- op : all_to_all
  doc : Send each rank its equal part of `split_axis`, and join what arrives along `concat_axis`.
  args : (Tensor x, int split_axis, int concat_axis, int group_id, int nranks)
  output : Tensor(out), Tensor(mark)
  infer_meta :
    func : AllToAllInferMeta
    param : [x, split_axis, concat_axis, nranks]
    checks :
      - nranks >= 1
    outputs :
      mark : int32[1]
  kernel :
    func : all_to_all
    dtypes : float32, float64, float16, bfloat16, int32, int64
    devices : cpu, gpu
    host : mark
  intermediate : mark
  backward : all_to_all_grad
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

- backward_op : all_to_all_grad
  forward : all_to_all (Tensor x, int split_axis, int concat_axis, int group_id, int nranks)
    -> Tensor(out), Tensor(mark)
  args : (Tensor mark, Tensor out_grad, int split_axis, int concat_axis, int group_id, int nranks)
  output : Tensor(x_grad)
  infer_meta :
    func : AllToAllGradInferMeta
    param : [out_grad, split_axis, concat_axis, nranks]
  kernel :
    func : all_to_all_grad
    data_type : out_grad
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
    host : mark
  traits : pir::SideEffectTrait, paddle_ext::CollectiveTrait

# What `sharding.parallelize` adds to a program with `shard_parameters=True`.

- op : fetch_weights
  doc : |
    Start gathering a layer's weights from every rank's pieces, in one collective.

    On the CPU it goes on in the background. Only `receive_weights` may read `buffer`.
  args : (Tensor[] pieces, int[] axes, int64_t[] lengths, int group_id, int nranks)
  arg_docs :
    pieces : They have one dtype, and are cut as `numpy.array_split` cuts.
    axes : For each weight, the axis along which it is cut.
    lengths : For each weight, the whole length of that axis.
    group_id : On the CPU, a background group that nothing else uses.
  output : Tensor(buffer)
  infer_meta :
    func : FetchWeightsInferMeta
    param : [pieces, axes, lengths, nranks]
  kernel :
    func : fetch_weights
    data_type : pieces
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  traits : &layer_traits
    pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait, paddle_ext::CollectiveTrait

- op : receive_weights
  doc : Wait for `fetch_weights`, which was given the same arguments, and return the whole weights.
  args : (Tensor buffer, Tensor[] pieces, int[] axes, int64_t[] lengths, int group_id, int nranks)
  output : Tensor[](weights){pieces.size()}
  infer_meta :
    func : ReceiveWeightsInferMeta
    param : [buffer, pieces, axes, lengths, nranks]
  kernel :
    func : receive_weights
    data_type : pieces
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  traits : *layer_traits

- op : send_gradients
  doc : |
    Start averaging the gradients of a layer's weights, of which each rank is to get its pieces.

    It is the reverse of `fetch_weights`. Only `receive_gradients` may read `buffer`.
  args : (Tensor[] gradients, int[] axes, int64_t[] lengths, int group_id, int nranks)
  output : Tensor(buffer)
  infer_meta :
    func : SendGradientsInferMeta
    param : [gradients, axes, lengths, nranks]
  kernel :
    func : send_gradients
    data_type : gradients
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  traits : *layer_traits

- op : receive_gradients
  doc : Wait for `send_gradients`, and return a mean gradient for each of this rank's `pieces`.
  args : (Tensor buffer, Tensor[] pieces, int[] axes, int64_t[] lengths, int group_id, int nranks)
  output : Tensor[](gradients){pieces.size()}
  infer_meta :
    func : ReceiveGradientsInferMeta
    param : [buffer, pieces, axes, lengths, nranks]
  kernel :
    func : receive_gradients
    data_type : pieces
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  traits : *layer_traits

# What keeps the memory that in-place ops change out of the reach of Paddle's passes. None is tagged
# pure, as each depends on when it runs.

- op : snapshot
  doc : Copy the values that `x` has at this point of the program.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : snapshot
    dtypes : float32, float64, float16, bfloat16, int32, int64, int16, int8, uint8, bool, complex64,
      complex128
    devices : cpu, gpu
  backward : snapshot_grad

- backward_op : snapshot_grad
  forward : snapshot (Tensor x) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  invoke : snapshot(out_grad)

- op : updated
  doc : Stand for `x` after a write. `out` takes over the memory of `values`, and the history of `x`.
  args : (Tensor x, Tensor values)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(values)
  kernel :
    func : updated
    param : [values]
    data_type : values
    dtypes : float32, float64, float16, bfloat16, int32, int64, int16, int8, uint8, bool, complex64,
      complex128
    devices : cpu, gpu
  no_need_buffer : x
  backward : updated_grad

- backward_op : updated_grad
  forward : updated (Tensor x, Tensor values) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  invoke : snapshot(out_grad)

- op : overwrite_
  doc : Copy the elements of `values`, in whatever shape, into `x`.
  args : (Tensor x, Tensor values)
  output : Tensor(out)
  infer_meta :
    checks :
      - numel(values) == numel(x)
      - dtype(values) == dtype(x)
  kernel :
    func : overwrite
    dtypes : float32, float64, float16, bfloat16, int32, int64, int16, int8, uint8, bool, complex64,
      complex128
    devices : cpu, gpu
  inplace : (x -> out)
  traits : paddle::dialect::ForwardOnlyTrait

- op : accumulate_gradient
  doc : |
    Pass a leaf's gradient out of a trace of `paddle_ext.to_static`.

    If the running backward pass has named a tensor or a listener for `slot`, the gradient is added
    to the one and shown to the other, and `rest` is a scalar of no meaning. A scalar `gradient`
    stands for one whose parts have been added already.
  args : (Tensor gradient, int64_t slot)
  output : Tensor(rest)
  infer_meta :
    outputs :
      rest : like(gradient)
  kernel :
    func : accumulate_gradient
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  traits : paddle::dialect::ForwardOnlyTrait

- op : accumulate_embedding_gradient
  doc : |
    Add an embedding's part to the gradient of its `weight`, in a trace of `paddle_ext.to_static`.

    If the running backward pass has named a tensor for `slot`, the part is added to that, and `rest`
    is a scalar of no meaning. Otherwise `rest` is the part plus `earlier`.
  args : (Tensor earlier, Tensor weight, Tensor ids, Tensor out_grad, int64_t padding_idx,
    int64_t slot)
  arg_docs :
    earlier : The `rest` of the op that took the parts before this one.
    weight : Only its shape is read.
  output : Tensor(rest)
  infer_meta :
    checks :
      - ndim(weight) == 2
      - dtype(ids) in [int32, int64]
      - dtype(earlier) == dtype(out_grad)
      - dtype(weight) == dtype(out_grad)
      - numel(out_grad) == numel(ids) * shape(weight)[1]
    outputs :
      rest : like(weight)
  kernel :
    func : accumulate_embedding_gradient
    data_type : out_grad
  optional : earlier
  no_need_buffer : weight
  traits : paddle::dialect::ForwardOnlyTrait

- op : accumulate_product_gradient
  doc : |
    As `accumulate_embedding_gradient`, for the part `x.T @ y` that a product gives its weight.

    The leading axes of `x` and of `y` count as one.
  args : (Tensor earlier, Tensor x, Tensor y, int64_t slot)
  output : Tensor(rest)
  infer_meta :
    checks :
      - ndim(x) >= 2
      - shape(x)[:-1] == shape(y)[:-1]
      - dtype(earlier) == dtype(x)
      - dtype(y) == dtype(x)
    outputs :
      rest : dtype(x)[shape(x)[-1], shape(y)[-1]]
  kernel :
    func : accumulate_product_gradient
    data_type : x
  optional : earlier
  traits : paddle::dialect::ForwardOnlyTrait

- op : accumulate_cross_entropy_gradient
  doc : |
    As `accumulate_embedding_gradient`, for the part that `linear_cross_entropy` gives its weight.
  args : (Tensor earlier, Tensor x, Tensor weight, Tensor label, Tensor bias,
    Tensor prepared_weight, Tensor loss_grad, bool transpose_weight, int64_t ignore_index,
    double label_smoothing, double floor, int64_t slot)
  output : Tensor(rest)
  infer_meta :
    checks :
      - ndim(x) >= 1
      - ndim(weight) == 2
      - dtype(earlier) == dtype(x)
      - dtype(weight) == dtype(x)
      - dtype(bias) == dtype(x)
      - dtype(prepared_weight) == dtype(x)
      - dtype(loss_grad) == dtype(x)
      - dtype(label) in [int32, int64]
      - 0 < shape(x)[-1] == (shape(weight)[1] if transpose_weight else shape(weight)[0])
      - shape(bias) == [shape(weight)[0] if transpose_weight else shape(weight)[1]]
      - numel(label) == numel(shape(x)[:-1])
      - shape(loss_grad) == shape(label)
    outputs :
      rest : like(weight)
  kernel :
    func : accumulate_cross_entropy_gradient
    data_type : x
  optional : earlier, bias, prepared_weight
  traits : paddle::dialect::ForwardOnlyTrait

# What paddle_ext.passes.recompute_layers adds to a program.

- op : copy_after
  doc : |
    Copy `x`, once `after` has been computed.

    The executor runs an op as soon as its operands exist, so this holds back whatever reads the
    copy. A view would not do: the executor may let its last reader overwrite it.
  args : (Tensor x, Tensor after)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : snapshot
    param : [x]
    data_type : x
    dtypes : float32, float64, float16, bfloat16, int32, int64, uint8, bool
    devices : cpu, gpu
  no_need_buffer : after
  traits : paddle::dialect::ForwardOnlyTrait
  tags : pure

- op : pack_mask
  doc : Store a dropout's mask at one bit an element, the first in the lowest bit.
  args : (Tensor mask)
  output : Tensor(bits)
  infer_meta :
    outputs :
      bits : uint8[(numel(mask) + 7) // 8]
  kernel :
    func : pack_mask
    dtypes : uint8
    devices : cpu, gpu
  traits : paddle::dialect::ForwardOnlyTrait
  tags : pure

- op : unpack_mask
  doc : Restore the mask that `pack_mask` stored, in the shape of `x`.
  args : (Tensor bits, Tensor x)
  output : Tensor(mask)
  infer_meta :
    checks :
      - numel(bits) == (numel(x) + 7) // 8
    outputs :
      mask : uint8[shape(x)]
  kernel :
    func : unpack_mask
    data_type : bits
    dtypes : uint8
    devices : cpu, gpu
  no_need_buffer : x
  traits : paddle::dialect::ForwardOnlyTrait
  tags : pure

- op : replay_dropout
  doc : |
    Repeat a dropout from its packed mask, with the arithmetic of Paddle's kernel for the device.

    The CPU takes only float32 and float64.
  args : (Tensor x, Tensor bits, float keep = 1.0f)
  arg_docs :
    keep : What the surviving elements are divided by.
  output : Tensor(out)
  infer_meta :
    checks :
      - 0 < keep <= 1
      - dtype(bits) == uint8
      - numel(bits) == (numel(x) + 7) // 8
    outputs :
      out : like(x)
  kernel :
    func : replay_dropout
    data_type : x
    dtypes : float32, float64, float16, bfloat16
    devices : cpu, gpu
  traits : paddle::dialect::ForwardOnlyTrait
  tags : pure

- op : release
  doc : |
    As `release_`, free the memory of `x` on the CPU at once. `out` is empty.

    Recomputed programs that version 0.1.0 saved hold this op. The executor turns `release`, which
    does nothing, into `release_` if nothing reads or fetches `x` afterwards.
    Under `FLAGS_check_nan_inf`, which reads both tensors, nothing is freed and `out` is `x`.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    outputs :
      out : like(x)
  kernel :
    func : release
    dtypes : float32, float64, float16, bfloat16, uint8
    devices : cpu, gpu
  inplace : (x -> out)
  traits : pir::SideEffectTrait, paddle::dialect::ForwardOnlyTrait
