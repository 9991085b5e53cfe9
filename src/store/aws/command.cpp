#include "store/aws/command.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <system_error>

#include "base/bytes.h"
#include "base/fail.h"

namespace pulse::aws {
namespace {

constexpr Seconds kTimeLimit{120};  // Enough for a person to answer a prompt.
constexpr int kPollMs = 25;
constexpr int kShellCannotExecute = 126;
constexpr int kShellCannotFind = 127;

[[noreturn]] void fail_exit(int status) {
  if (status == kShellCannotExecute || status == kShellCannotFind) {
    fail(Code::kDenied, "its program was not found, or is not executable");
  }
  fail(Code::kUnavailable, "it exited with status {}", status);
}

class Child {
 public:
  explicit Child(std::string command) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_to_start(errno);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    std::string shell = "/bin/sh";
    std::string flag = "-c";
    const std::array<char*, 4> arguments = {shell.data(), flag.data(), command.data(), nullptr};
    const int error =
        ::posix_spawn(&id_, shell.c_str(), &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    ::close(ends[1]);
    output_ = ends[0];
    if (error != 0) {
      ::close(output_);
      fail_to_start(error);
    }
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    ::close(output_);
    if (exit_status()) return;
    ::kill(id_, SIGKILL);
    ::waitpid(id_, nullptr, 0);
  }

  // Appends what arrives within `wait_ms`. False if nothing did.
  bool read_into(std::string& text, int wait_ms) const {
    pollfd ready{output_, POLLIN, 0};
    if (::poll(&ready, 1, wait_ms) <= 0) return false;
    std::array<char, 4096> buffer{};
    const ssize_t got = ::read(output_, buffer.data(), buffer.size());
    if (got > 0) text.append(buffer.data(), got);
    return got > 0;
  }

  // Empty while it runs. In a program that ignores SIGCHLD the status is lost, and reads as 0.
  std::optional<int> exit_status() {
    int status = 0;
    if (!exit_status_ && ::waitpid(id_, &status, WNOHANG) != 0) {
      exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return exit_status_;
  }

 private:
  [[noreturn]] static void fail_to_start(int cause) {
    fail(Code::kUnavailable, "it cannot be started: {}", std::generic_category().message(cause));
  }

  pid_t id_ = 0;
  int output_ = -1;
  std::optional<int> exit_status_;
};

}  // namespace

std::string output_of(const std::string& command, const Cancel& cancel) {
  Child child(command);
  const auto deadline = std::chrono::steady_clock::now() + kTimeLimit;
  std::string output;
  for (;;) {
    cancel.check();
    if (output.size() > kMiB) fail(Code::kDenied, "it printed more than 1 MiB");
    if (std::chrono::steady_clock::now() > deadline) {
      fail(Code::kDenied, "it did not finish in {} s", kTimeLimit.count());
    }
    // The exit ends the wait, not the pipe's end: a daemon that it started may keep that open.
    const std::optional<int> status = child.exit_status();
    if (child.read_into(output, status ? 0 : kPollMs)) continue;
    if (status == 0) return output;
    if (status) fail_exit(*status);
    cancel.sleep(Seconds(0.001));
  }
}

}  // namespace pulse::aws
