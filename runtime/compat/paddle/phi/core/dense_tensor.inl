// Paddle 2's DenseTensor includes this file into its body, but the wheel leaves it out. These are
// the members that we use. Paddle 3 finds its own copy first.
public:
bool IsInitialized() const { return holder_ != nullptr; }
const std::shared_ptr<phi::Allocation>& Holder() const { return holder_; }
size_t offset() const { return meta_.offset; }
void set_offset(size_t offset) { meta_.offset = offset; }
DenseTensor& ShareDataWith(const DenseTensor& source);

private:
// Stands for oneDNN's handle, which comes last in the wheel's build. runtime/abi/check.cc makes sure.
std::shared_ptr<void> memory_descriptor_;
