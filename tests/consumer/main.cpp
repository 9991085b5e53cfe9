// A user's program, which sees only the installed headers and library.
#include <pulse/publisher.h>
#include <pulse/subscriber.h>
#include <pulse/version.h>

#include <cstdio>

int main() {
  const pulse::TensorInfo info{"weight", pulse::Dtype::kBF16, {64, 64}};
  const pulse::Bytes trained(info.bytes(), 0x3C);
  pulse::Bytes served(info.bytes());

  const pulse::Stream stream("stream");
  pulse::Publisher publisher(stream);
  publisher.publish(std::array{pulse::TensorView{info, trained}});
  publisher.close();

  pulse::Subscriber subscriber(stream);
  subscriber.stage()->apply_to(std::array{pulse::MutableTensorView{info, served}});
  if (served == trained) return 0;
  std::puts("the served weights differ from the trained ones");
  return 1;
}
