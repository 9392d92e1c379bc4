// The CPU kernels for one instruction set. Compile with FASTCAPS_ISA and FASTCAPS_LANES defined.
#include <cinttypes>
#include <cstdio>

#include "cpu/route.h"

#define FASTCAPS_QUOTE(name) #name
#define FASTCAPS_TEXT(name) FASTCAPS_QUOTE(name)

namespace fastcaps::cpu::FASTCAPS_ISA {
namespace {

void describe(const RouteParams& p, char* text, size_t capacity) {
  const Plan plan = Planner(p, false).best();
  const char* votes = p.votes == Votes::kShared ? "no votes are formed"
                      : !plan.keep_votes        ? "votes are made or read anew in each pass"
                                                : "votes are kept for one chunk of the batch";
  const int samples = kLanes / (plan.spread * plan.along);
  std::snprintf(
      text, capacity,
      "CPU kernels (%s), in the layout that the cost model finds cheapest: a vector holds "
      "%d samples x %d inputs x %d numbers, %s, a chunk has %" PRId64 " samples, and %" PRId64
      " tasks can run at once",
      FASTCAPS_TEXT(FASTCAPS_ISA), samples, plan.spread, plan.along, votes,
      min(p.B, plan.chunk * samples), plan.tasks);
}

}  // namespace

extern const Kernels kernels;
const Kernels kernels = {FASTCAPS_TEXT(FASTCAPS_ISA), route_forward, route_backward, squash,
                         describe};

}  // namespace fastcaps::cpu::FASTCAPS_ISA
