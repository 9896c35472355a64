// Runs a GPU kernel's threads one after another, each up to its next barrier, and watches every
// load and store. Two threads race if they touch one cell between the same barriers, or from
// different blocks, and one of them writes.

#define _XOPEN_SOURCE 700
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr int kSeveral = -1;
enum Kind { kOperand, kResult, kOfBlock, kOfThread };

struct Region {
  size_t bytes;
  int kind;
};

struct Touch {
  int block = 0, thread = 0;
  long round = 0;  // 0 for none
};

struct Cell {
  Touch write, read;
};

void (*kernel)(void**);
void** arguments;
const char* fault;
int block, thread, finished;
long round_number;
ucontext_t scheduler;
std::vector<ucontext_t> contexts;
std::map<char*, Region> regions;
std::unordered_map<char*, Cell> global_cells, shared_cells;

bool Conflicts(const Touch& earlier) {
  bool is_beside = earlier.round == round_number && earlier.thread != thread;
  return earlier.round && (earlier.block != block || is_beside);
}

void Fail(const char* why) {
  fault = why;
  setcontext(&scheduler);
}

void Start() {
  kernel(arguments);
  finished++;
}

void RunBlock(char* stacks, int threads) {
  shared_cells.clear();
  for (thread = 0; thread < threads; thread++) {
    ucontext_t* context = &contexts[thread];
    getcontext(context);
    context->uc_stack.ss_sp = stacks + thread * kStackBytes;
    context->uc_stack.ss_size = kStackBytes;
    context->uc_link = &scheduler;
    makecontext(context, Start, 0);
  }
  for (finished = 0; !finished && !fault;) {
    round_number++;
    for (thread = 0; thread < threads && !fault; thread++) swapcontext(&scheduler, &contexts[thread]);
  }
  if (!fault && finished < threads) fault = "some threads miss a barrier";
}

}  // namespace

extern "C" {

int emulated_tid() { return thread; }
int emulated_ctaid() { return block; }
void emulated_barrier() { swapcontext(&contexts[thread], &scheduler); }
void emulated_region(char* start, long bytes, int kind) { regions[start] = {size_t(bytes), kind}; }

void emulated_touch(char* address, int bytes, int is_write) {
  auto after = regions.upper_bound(address);
  if (after == regions.begin()) Fail("an access is out of bounds");
  auto [start, region] = *--after;
  if (address + bytes > start + region.bytes) Fail("an access is out of bounds");
  if (uintptr_t(address) % bytes) Fail("an access is misaligned");
  if (region.kind == kOperand && is_write) Fail("an operand is written");
  if (region.kind == kOperand || region.kind == kOfThread) return;
  Cell& cell = (region.kind == kOfBlock ? shared_cells : global_cells)[address];
  if (Conflicts(cell.write) || (is_write && Conflicts(cell.read))) Fail("two threads race");
  Touch now = {block, thread, round_number};
  if (!is_write && cell.read.round && cell.read.block != block) now.block = kSeveral;
  if (!is_write && cell.read.round == round_number && cell.read.thread != thread) now.thread = kSeveral;
  (is_write ? cell.write : cell.read) = now;
}

// Gives the first fault, or null. The arguments' regions have been declared.
const char* emulated_launch(void (*entry)(void**), void** addresses, int blocks, int threads) {
  std::unique_ptr<char[]> stacks(new char[threads * kStackBytes]);
  kernel = entry, arguments = addresses, fault = nullptr;
  contexts.resize(threads);
  for (block = 0; block < blocks && !fault; block++) RunBlock(stacks.get(), threads);
  regions.clear();
  global_cells.clear();
  return fault;
}
}
