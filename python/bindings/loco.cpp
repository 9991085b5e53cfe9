#include <nanobind/stl/shared_ptr.h>

#include "loco/outliers.h"
#include "loco/replica.h"
#include "models.h"
#include "topics.h"

namespace pulse::python {
namespace {

using FloatArray = nb::ndarray<nb::numpy, float, nb::ndim<1>>;
using MessageArray = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;

std::vector<ByteView> byte_views(const std::vector<ReadBuffer>& buffers) {
  std::vector<ByteView> views;
  views.reserve(buffers.size());
  for (const ReadBuffer& buffer : buffers) views.push_back(view_of(buffer));
  return views;
}

std::vector<TensorInfo> to_infos(const std::vector<InfoTuple>& tensors) {
  std::vector<TensorInfo> infos(tensors.size());
  std::transform(tensors.begin(), tensors.end(), infos.begin(), to_info);
  return infos;
}

LocoContent content_if(bool flush) { return flush ? LocoContent::kFlush : LocoContent::kMove; }

MessageArray owning_array(Bytes bytes) {
  auto owned = std::make_unique<Bytes>(std::move(bytes));
  const nb::capsule owner(owned.get(),
                          [](void* held) noexcept { delete static_cast<Bytes*>(held); });
  Bytes& kept = *owned.release();
  return MessageArray(kept.data(), {kept.size()}, owner);
}

template <typename Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release release;
  return work();
}

void make_replica(LocoReplica* self, const std::vector<InfoTuple>& tensors, unsigned rank,
                  unsigned replicas, bool dense, bool unbiased, float gain, unsigned value_bits,
                  float floor, float outer_lr, float outer_momentum, unsigned threads,
                  const std::optional<GpuMemory>& gpu_state) {
  new (self)
      LocoReplica(to_infos(tensors),
                  {dense, gain, value_bits, floor, outer_lr, outer_momentum, threads, unbiased},
                  rank, replicas, gpu_state ? gpu_state->pointer() : GpuPointer());
}

// The arrays keep the replica alive.
std::tuple<FloatArray, FloatArray, FloatArray> state_arrays(LocoReplica& replica, size_t tensor) {
  const nb::object owner = nb::find(replica);
  const auto array = [&](std::span<float> values) {
    return FloatArray(values.data(), {values.size()}, owner);
  };
  const LocoState state = replica.state(tensor);
  return {array(state.theta), array(state.momentum), array(state.error)};
}

// The bytes, the entries, the squares of the move, and any divergence.
std::tuple<MessageArray, uint64_t, double, std::string> encode_segment(
    LocoReplica& replica, uint64_t round, size_t segment, const Model& weights, bool flush) {
  LocoMessage message =
      without_gil([&] { return replica.encode(round, segment, *weights.live, content_if(flush)); });
  return {owning_array(std::move(message.bytes)), message.entries, message.squares,
          message.divergence};
}

void check_segment(LocoReplica& replica, uint64_t round, size_t segment,
                   const std::vector<ReadBuffer>& messages, bool flush) {
  without_gil([&] { replica.check(round, segment, byte_views(messages), content_if(flush)); });
}

void apply_segment(LocoReplica& replica, uint64_t round, size_t segment,
                   const std::vector<ReadBuffer>& messages, const Model& weights, bool flush) {
  without_gil([&] {
    replica.apply(round, segment, byte_views(messages), *weights.live, content_if(flush));
  });
}

MessageArray pack_segment(const LocoReplica& replica, size_t segment) {
  return owning_array(without_gil([&] { return replica.pack(segment); }));
}

void unpack_segment(LocoReplica& replica, size_t segment, const ReadBuffer& packed) {
  without_gil([&] { replica.unpack(segment, view_of(packed)); });
}

std::pair<double, double> move_limit(const std::vector<double>& moves, double usual,
                                     uint64_t weights) {
  const loco::MoveLimit limit = loco::limit_moves(moves, usual, weights);
  return {limit.most, limit.usual};
}

}  // namespace

void bind_loco_site(nb::module_& module);

// Most calls handle one segment of the model, so they return soon enough for Ctrl-C.
void bind_loco(nb::module_& module) {
  nb::class_<LocoReplica>(module, "LocoReplica")
      .def("__init__", make_replica, "tensors"_a, "rank"_a, "replicas"_a, nb::kw_only(), "dense"_a,
           "unbiased"_a, "gain"_a, "value_bits"_a, "floor"_a, "outer_lr"_a, "outer_momentum"_a,
           "threads"_a, "gpu_state"_a.none())
      .def_static(
          "state_floats",
          [](const std::vector<InfoTuple>& tensors) {
            return LocoReplica::state_floats(to_infos(tensors));
          },
          "tensors"_a)
      .def("segments", [](const LocoReplica& replica) { return replica.segments().size(); })
      .def("state", state_arrays, "tensor"_a)
      .def("state_start", &LocoReplica::state_start, "tensor"_a)
      .def("digest", &LocoReplica::digest, WithoutGil())
      .def("encode", encode_segment, "round"_a, "segment"_a, "weights"_a, "flush"_a)
      .def("check", check_segment, "round"_a, "segment"_a, "messages"_a, "flush"_a)
      .def("apply", apply_segment, "round"_a, "segment"_a, "messages"_a, "weights"_a, "flush"_a)
      .def(
          "restart",
          [](LocoReplica& replica, const Model& weights) { replica.restart(*weights.live); },
          "weights"_a, WithoutGil())
      .def("pack", pack_segment, "segment"_a)
      .def("unpack", unpack_segment, "segment"_a, "packed"_a);
  module.def("limit_loco_moves", move_limit, "moves"_a, "usual"_a, "weights"_a);
  module.def(
      "gpu_free_bytes", [](const cuda::Gpu& gpu) { return gpu.device().free_bytes(); }, "gpu"_a);
  bind_loco_site(module);
}

}  // namespace pulse::python
