// Two `cuda` devices for a CPU build of torch. Their memory is the host's, and their kernels are the
// CPU's. What a GPU would make the host wait for, or would not survive, is counted.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

namespace {

using namespace at;

constexpr DeviceIndex kDevices = 2;
constexpr size_t kAlignment = 512;
thread_local DeviceIndex current = 0;
thread_local bool in_kernel = false;  // The copies that run a kernel on the CPU are not counted.

enum Counter { kWaits, kUploads, kAsserts };
std::atomic<long> counters[3];

void tally(Counter counter) {
  if (!in_kernel) ++counters[counter];
}

struct Memory : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    void* start = bytes ? aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment) : nullptr;
    return {start, start, &free, Device(kCUDA, current)};
  }
  DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} memory;

// Each device has one stream, which is always idle.
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  void setDevice(Device device) const override { exchangeDevice(device); }
  Device exchangeDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    return Device(kCUDA, std::exchange(current, device.index()));
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void destroyEvent(void*, DeviceIndex) const noexcept override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { tally(kWaits); }
  void synchronizeDevice(DeviceIndex) const override { tally(kWaits); }
};

struct RandomStream : CPUGeneratorImpl {
  RandomStream(DeviceIndex index) { device_ = Device(kCUDA, index < 0 ? current : index); }
};
Generator* default_generators[kDevices];

// The same memory, said to be on another device.
Tensor relabelled(const Tensor& x, Device device) {
  auto* owner = new Storage(x.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* p) { delete (Storage*)p; }, device);
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), nullptr, false);
  DispatchKeySet keys(device.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  Tensor y = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, x.dtype());
  y.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  y._set_conj(x.is_conj());
  y._set_neg(x.is_neg());
  return y;
}

Tensor on_host(const Tensor& x) { return x.is_cuda() && !x._is_zerotensor() ? relabelled(x, kCPU) : x; }

template <class T> using Maybe = std::optional<T>;

Tensor make_empty(IntArrayRef shape, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device> device,
                  Maybe<bool>, Maybe<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &memory, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef shape, IntArrayRef strides, Maybe<ScalarType> dtype, Maybe<Layout>,
                    Maybe<Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &memory, DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

void grow_storage(const Tensor& x) {
  size_t bytes = at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize(), x.storage_offset());
  const Storage& storage = x.storage();
  if (x.numel() == 0 || bytes <= storage.nbytes()) return;
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(x.device());
  DataPtr larger = memory.allocate(bytes);
  if (storage.nbytes()) memcpy(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

const Tensor& resize_in_place(const Tensor& x, IntArrayRef shape, Maybe<MemoryFormat> format) {
  if (x.sizes() != shape) x.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  if (format) x.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(x);
  return x;
}

Tensor& set_storage(Tensor& x, Storage storage, int64_t offset, IntArrayRef shape, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == x.device(), "The storage is on ", storage.device(), ", not ", x.device());
  TensorImpl* tensor = x.unsafeGetTensorImpl();
  tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_storage_offset(offset);
  if (strides.data() && strides.size() == shape.size()) tensor->set_sizes_and_strides(shape, strides);
  else tensor->set_sizes_contiguous(shape);
  grow_storage(x);
  return x;
}

Tensor& copy_into(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  if (to.numel() && from.is_cpu()) tally(kUploads);
  if (to.numel() && !non_blocking && (to.is_cpu() || from.is_cpu())) tally(kWaits);
  c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  Tensor resized = resize_in_place(to, from.sizes(), std::nullopt);
  return copy_into(resized, from, true);
}

Scalar read_scalar(const Tensor& x) {
  tally(kWaits);
  return on_host(x).item();
}

bool mentions(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::any_of(words.begin(), words.end(), [&](auto x) { return text.find(x) != text.npos; });
}

// Refuse operands on several devices, as CUDA's kernels do, and count what the call costs the host.
Device inspect(const c10::OperatorHandle& op, ArrayRef<IValue> arguments) {
  const std::string& name = op.schema().name();
  bool is_indexing = name == "aten::index" || mentions(name, {"index_put"});
  bool has_data_shape = op.hasTag(Tag::dynamic_output_shape) || op.hasTag(Tag::data_dependent_output);
  if ((has_data_shape && !is_indexing) || name == "aten::_linalg_check_errors") tally(kWaits);
  Maybe<Device> device;
  auto check = [&](const IValue& value, bool is_index) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const Tensor& x = value.toTensor();
    if (is_index && x.is_cpu()) tally(kUploads);
    if (is_index && (x.is_cpu() || x.scalar_type() == kBool)) tally(kWaits);
    if (x.is_cpu() && (is_index || x.dim() == 0 || mentions(name, {"ctc_loss"}))) return;
    TORCH_CHECK(x.is_cuda() && x.device() == device.value_or(x.device()),
                "Expected all tensors to be on the same device, but ", name, " got one on ", x.device());
    device = x.device();
  };
  for (const IValue& value : arguments) {
    if (!value.isList()) check(value, false);
    else for (const IValue& item : value.toListRef()) check(item, is_indexing);
  }
  return device.value_or(Device(kCUDA, current));
}

// Take a call's generator out of its arguments.
Generator generator_of(torch::jit::Stack& stack, size_t count, Device device) {
  for (auto x = stack.end() - count; x != stack.end(); ++x) {
    if (!x->isGenerator()) continue;
    Generator given = std::exchange(*x, IValue()).toGenerator();
    TORCH_CHECK(given.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return given;
  }
  return *default_generators[device.index()];
}

// The CPU's kernels draw from the CPU's generator, so that is lent the device's state.
void swap_states(Maybe<Generator>& own) {
  if (!own) return;
  Generator hosts = at::detail::getDefaultCPUGenerator();
  Tensor state = hosts.get_state();
  hosts.set_state(own->get_state());
  own->set_state(state);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (in_kernel) return at::native::cpu_fallback(op, stack);
  size_t count = op.schema().arguments().size();
  Device device = inspect(op, torch::jit::last(stack, count));
  if (op.schema().name() == "aten::native_batch_norm")  // It writes to these, and does not say so.
    for (size_t i : {3, 4})
      if (IValue& x = torch::jit::peek(stack, i, count); x.isTensor()) x = on_host(x.toTensor());
  Maybe<Generator> generator;
  if (op.hasTag(Tag::nondeterministic_seeded)) generator = generator_of(*stack, count, device);
  swap_states(generator);
  in_kernel = true;
  auto leave = c10::make_scope_exit([&] { in_kernel = false, swap_states(generator); });
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    // A GPU finds a bad value in the kernel, with an assertion that ends the process's use of it.
    std::string_view text = error.what_without_backtrace();
    bool is_of_a_value = mentions(text, {"out of bounds", "out of range", "between 0 and 1", "probability"});
    if (is_of_a_value && !mentions(text, {"Dimension out of range"})) ++counters[kAsserts];
    throw;
  }
}

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  const Generator& getDefaultGenerator(DeviceIndex i) const override { return *default_generators[i < 0 ? current : i]; }
  Generator getNewGenerator(DeviceIndex i) const override { return make_generator<RandomStream>(i); }
  Device getDeviceFromPtr(void*) const override { return Device(kCUDA, current); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

REGISTER_ALLOCATOR(at::kCUDA, &memory)
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

extern "C" long mock_counter(int which) { return counters[which]; }
extern "C" void mock_wait() { tally(kWaits); }
extern "C" int mock_device() { return current; }
extern "C" int mock_devices() { return kDevices; }
extern "C" int mock_exchange_device(int index) { return index < 0 ? index : std::exchange(current, index); }
extern "C" int mock_zero() { return 0; }

TORCH_LIBRARY(mock_card, m) {
  m.def("relabelled", &relabelled);
  m.def("make_default", [](const at::Tensor&, at::Generator x) { default_generators[x.device().index()] = new at::Generator(x); });
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", &make_empty);
  m.impl("empty_strided", &make_strided);
  m.impl("resize_", &resize_in_place);
  m.impl("copy_", &copy_into);
  m.impl("_copy_from_and_resize", &copy_and_resize);
  m.impl("_local_scalar_dense", &read_scalar);
  m.impl("record_stream", [](at::Tensor&, at::Stream) {});
  m.impl("set_.source_Storage_storage_offset", &set_storage);
  // The views, which a copy to the CPU would cut from their base.
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(&at::native::set_));
  m.impl("set_.source_Tensor", &at::native::set_tensor_);
  m.impl("is_set_to", &at::native::is_set_to);
  m.impl("as_strided", &at::native::as_strided_tensorimpl);
  m.impl("view", &at::native::view);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
  m.impl("unfold", &at::native::unfold);
  m.impl("view_as_real", &at::native::view_as_real);
  m.impl("view_as_complex", &at::native::view_as_complex);
  // These would otherwise look for cuDNN.
  for (const char* name : {"convolution", "convolution_backward", "_convolution"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
