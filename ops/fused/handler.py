"""The native side of the call from XLA, in LLVM's text: it shares a kernel's tasks among threads.

The structures are those of XLA's stable C interface, `xla/ffi/api/c_api.h`, at version 0.3.
None of XLA's threads ever waits. Whichever finishes the last task tells XLA so. A call that XLA
makes on the thread of a `runtime.Team` is shared among that team's threads instead.
"""

_TYPES = """
%Frame = type {i64, ptr, ptr, ptr, i32, %Buffers, %Buffers, {i64, ptr, i64, ptr, ptr, ptr}, ptr}
%Buffers = type {i64, ptr, i64, ptr, ptr}
%Metadata = type {i64, i64, ptr, i32, i32, i32, i64}
%Api = type {i64, ptr, {i64, ptr, i32, i32}, ptr, [16 x ptr]}

; The kernel, its tasks, the most threads that have scratch, and whether XLA has let go of it.
%State = type {ptr, i32, i32, i32}
; The kernel, the API, the future, the tasks, the threads that may take them, how many tasks have
; been taken and done, how many threads have come and have yet to leave, and the kernel's arguments.
%Job = type {ptr, ptr, ptr, i32, i32, i32, i32, i32, i32, [0 x ptr]}
%Team = type {i64, ptr, i64}

@kind = external global i64
@most_threads = external global i32
@team = external global %Team
@no_room = private constant [14 x i8] c"out of memory\\00"
declare ptr @malloc(i64)
declare void @free(ptr)
declare i64 @pthread_self()
declare i32 @clock_gettime(i32, ptr)
"""

# XLA's threads take subnormal numbers for zero, and torch's do not.
_FLOAT_MODES = {
    "x86_64": """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define private i64 @mode() {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %bits = load i32, ptr %slot
  %mode = zext i32 %bits to i64
  ret i64 %mode
}
define private void @set_mode(i64 %mode, i1 %keeps_subnormals) {
  %slot = alloca i32
  %bits = trunc i64 %mode to i32
  %cleared = and i32 %bits, -32833
  %chosen = select i1 %keeps_subnormals, i32 %cleared, i32 %bits
  store i32 %chosen, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
""",
    "aarch64": """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define private i64 @mode() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}
define private void @set_mode(i64 %mode, i1 %keeps_subnormals) {
  %cleared = and i64 %mode, -16777217
  %chosen = select i1 %keeps_subnormals, i64 %cleared, i64 %mode
  call void @llvm.aarch64.set.fpcr(i64 %chosen)
  ret void
}
""",
}
ARCHITECTURES = frozenset(_FLOAT_MODES)

# In XLA's table of functions: 0 makes an error, 2 destroys one, 8 gets the state, 11 schedules a
# task, 13 makes a future, and 14 completes one.
_FUNCTIONS = """
; Call a function of XLA's on a structure of up to six words. It gives an error, and the last word.
define private {ptr, ptr} @ask(ptr %api, i32 %which, i64 %words, ptr %a, ptr %b, ptr %c, ptr %d) {
  %args = alloca [6 x ptr]
  %size = mul i64 %words, 8
  %with_a = insertvalue [6 x ptr] zeroinitializer, ptr %a, 2
  %with_b = insertvalue [6 x ptr] %with_a, ptr %b, 3
  %with_c = insertvalue [6 x ptr] %with_b, ptr %c, 4
  %with_d = insertvalue [6 x ptr] %with_c, ptr %d, 5
  store [6 x ptr] %with_d, ptr %args
  store i64 %size, ptr %args
  %entry = getelementptr %Api, ptr %api, i32 0, i32 4, i32 %which
  %function = load ptr, ptr %entry
  %error = call ptr %function(ptr %args)
  %end = getelementptr ptr, ptr %args, i64 %words
  %last = getelementptr ptr, ptr %end, i64 -1
  %answer = load ptr, ptr %last
  %first = insertvalue {ptr, ptr} poison, ptr %error, 0
  %both = insertvalue {ptr, ptr} %first, ptr %answer, 1
  ret {ptr, ptr} %both
}

define void @release(ptr %state) {
  %flag = getelementptr %State, ptr %state, i32 0, i32 3
  store atomic i32 1, ptr %flag release, align 4
  ret void
}

define private void @leave(ptr %job) {
  %staying = getelementptr %Job, ptr %job, i32 0, i32 8
  %before = atomicrmw sub ptr %staying, i32 1 acq_rel
  %is_last = icmp eq i32 %before, 1
  br i1 %is_last, label %last, label %end
last:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

define private void @take_tasks(ptr %job) {
start:
  %head = load {ptr, ptr, ptr, i32, i32}, ptr %job
  %kernel = extractvalue {ptr, ptr, ptr, i32, i32} %head, 0
  %api = extractvalue {ptr, ptr, ptr, i32, i32} %head, 1
  %future = extractvalue {ptr, ptr, ptr, i32, i32} %head, 2
  %tasks = extractvalue {ptr, ptr, ptr, i32, i32} %head, 3
  %threads = extractvalue {ptr, ptr, ptr, i32, i32} %head, 4
  %taken = getelementptr %Job, ptr %job, i32 0, i32 5
  %done = getelementptr %Job, ptr %job, i32 0, i32 6
  %come = getelementptr %Job, ptr %job, i32 0, i32 7
  %arguments = getelementptr %Job, ptr %job, i32 0, i32 9
  %thread = atomicrmw add ptr %come, i32 1 monotonic
  %mode = call i64 @mode()
  %has_scratch = icmp slt i32 %thread, %threads
  br i1 %has_scratch, label %take, label %end
take:
  ; Neighbouring tasks lie side by side in memory, so take half a fair share of those that are left.
  %seen = load atomic i32, ptr %taken monotonic, align 4
  %left = sub i32 %tasks, %seen
  %shares = shl i32 %threads, 1
  %share = sdiv i32 %left, %shares
  %wanted = call i32 @llvm.smax.i32(i32 %share, i32 1)
  %first = atomicrmw add ptr %taken, i32 %wanted monotonic
  %rest = sub i32 %tasks, %first
  %count = call i32 @llvm.smin.i32(i32 %wanted, i32 %rest)
  %is_left = icmp sgt i32 %count, 0
  br i1 %is_left, label %begin, label %end
begin:
  %stop = add i32 %first, %count
  call void @set_mode(i64 %mode, i1 true)
  br label %run
run:
  %task = phi i32 [%first, %begin], [%following, %run]
  call void %kernel(ptr %arguments, i32 %task, i32 %thread)
  %following = add i32 %task, 1
  %goes_on = icmp slt i32 %following, %stop
  br i1 %goes_on, label %run, label %report
report:
  call void @set_mode(i64 %mode, i1 false)
  %before = atomicrmw add ptr %done, i32 %count acq_rel
  %finished = add i32 %before, %count
  %is_last = icmp eq i32 %finished, %tasks
  br i1 %is_last, label %complete, label %take
complete:
  call {ptr, ptr} @ask(ptr %api, i32 14, i64 3, ptr %future, ptr null, ptr null, ptr null)
  br label %end
end:
  ret void
}

define private void @work(ptr %job) {
  call void @take_tasks(ptr %job)
  call void @leave(ptr %job)
  ret void
}

; By Linux's monotonic clock.
define private i64 @nanoseconds() {
  %slot = alloca {i64, i64}
  call i32 @clock_gettime(i32 1, ptr %slot)
  %time = load {i64, i64}, ptr %slot
  %seconds = extractvalue {i64, i64} %time, 0
  %rest = extractvalue {i64, i64} %time, 1
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %rest
  ret i64 %sum
}

; Run a job on XLA's threads and this one, or on a team.
define private void @share(ptr %job, i32 %threads, ptr %api, ptr %context, ptr %parallel) {
start:
  %has_team = icmp ne ptr %parallel, null
  %needs_help = icmp sgt i32 %threads, 1
  %is_for_team = and i1 %has_team, %needs_help
  br i1 %is_for_team, label %together, label %next
together:
  ; To ask for fewer threads than the team has would end the others.
  call void %parallel(ptr @take_tasks, ptr %job, i32 0, i32 0)
  call void @free(ptr %job)
  ret void
next:
  %helpers = phi i32 [1, %start], [%more, %schedule], [%more, %refused]
  %is_short = icmp slt i32 %helpers, %threads
  br i1 %is_short, label %schedule, label %run
schedule:
  %more = add i32 %helpers, 1
  %sent = call {ptr, ptr} @ask(ptr %api, i32 11, i64 5, ptr %context, ptr @work, ptr %job, ptr null)
  %refusal = extractvalue {ptr, ptr} %sent, 0
  %has_pool = icmp eq ptr %refusal, null
  br i1 %has_pool, label %next, label %refused
refused:
  call {ptr, ptr} @ask(ptr %api, i32 2, i64 3, ptr %refusal, ptr null, ptr null, ptr null)
  call void @leave(ptr %job)
  br label %next
run:
  call void @work(ptr %job)
  ret void
}

; Copy the addresses out of a list of XLA's buffers, and give the place after them.
define private ptr @copy_addresses(%Buffers %list, ptr %to) {
start:
  %count = extractvalue %Buffers %list, 2
  %buffers = extractvalue %Buffers %list, 4
  br label %next
next:
  %i = phi i64 [0, %start], [%following, %copy]
  %place = getelementptr ptr, ptr %to, i64 %i
  %is_left = icmp slt i64 %i, %count
  br i1 %is_left, label %copy, label %end
copy:
  %entry = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %entry
  %field = getelementptr {i64, ptr, i32, ptr}, ptr %buffer, i32 0, i32 3
  %address = load ptr, ptr %field
  store ptr %address, ptr %place
  %following = add i64 %i, 1
  br label %next
end:
  ret ptr %place
}

define ptr @execute(ptr %call) {
start:
  %frame = load %Frame, ptr %call
  %extension = extractvalue %Frame %frame, 1
  %is_question = icmp ne ptr %extension, null
  br i1 %is_question, label %describe, label %allocate
describe:
  %field = getelementptr {i64, i32, ptr, ptr}, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %field
  %id = load i64, ptr @kind
  %filled = insertvalue %Metadata {i64 48, i64 24, ptr null, i32 0, i32 3, i32 0, i64 0}, i64 %id, 6
  store %Metadata %filled, ptr %metadata
  ret ptr null
allocate:
  %api = extractvalue %Frame %frame, 2
  %context = extractvalue %Frame %frame, 3
  %operands = extractvalue %Frame %frame, 5
  %results = extractvalue %Frame %frame, 6
  %got = call {ptr, ptr} @ask(ptr %api, i32 8, i64 6, ptr %context, ptr null, ptr @kind, ptr null)
  %error = extractvalue {ptr, ptr} %got, 0
  %has_state = icmp eq ptr %error, null
  br i1 %has_state, label %reserve, label %no_state
no_state:
  ret ptr %error
reserve:
  %operand_count = extractvalue %Buffers %operands, 2
  %result_count = extractvalue %Buffers %results, 2
  %count = add i64 %operand_count, %result_count
  %end_of_job = getelementptr %Job, ptr null, i32 0, i32 9, i64 %count
  %bytes = ptrtoint ptr %end_of_job to i64
  %job = call ptr @malloc(i64 %bytes)
  %has_memory = icmp ne ptr %job, null
  br i1 %has_memory, label %fill, label %exhausted
exhausted:
  %code = inttoptr i64 8 to ptr
  %made = call {ptr, ptr} @ask(ptr %api, i32 0, i64 4, ptr @no_room, ptr %code, ptr null, ptr null)
  %new_error = extractvalue {ptr, ptr} %made, 0
  ret ptr %new_error
fill:
  %state_address = extractvalue {ptr, ptr} %got, 1
  %state = load %State, ptr %state_address
  %kernel = extractvalue %State %state, 0
  %tasks = extractvalue %State %state, 1
  %with_scratch = extractvalue %State %state, 2
  %allowed = load i32, ptr @most_threads
  %threads = call i32 @llvm.smin.i32(i32 %with_scratch, i32 %allowed)
  %promised = call {ptr, ptr} @ask(ptr %api, i32 13, i64 3, ptr null, ptr null, ptr null, ptr null)
  %future = extractvalue {ptr, ptr} %promised, 1
  %future_field = getelementptr %Frame, ptr %call, i32 0, i32 8
  store ptr %future, ptr %future_field
  %job.0 = insertvalue %Job zeroinitializer, ptr %kernel, 0
  %job.1 = insertvalue %Job %job.0, ptr %api, 1
  %job.2 = insertvalue %Job %job.1, ptr %future, 2
  %job.3 = insertvalue %Job %job.2, i32 %tasks, 3
  %job.4 = insertvalue %Job %job.3, i32 %threads, 4
  %job.8 = insertvalue %Job %job.4, i32 %threads, 8
  store %Job %job.8, ptr %job
  %arguments = getelementptr %Job, ptr %job, i32 0, i32 9
  %rest = call ptr @copy_addresses(%Buffers %operands, ptr %arguments)
  call ptr @copy_addresses(%Buffers %results, ptr %rest)
  %team = load %Team, ptr @team
  %leader = extractvalue %Team %team, 0
  %this_thread = call i64 @pthread_self()
  %is_leader = icmp eq i64 %leader, %this_thread
  br i1 %is_leader, label %lead, label %in_pool
in_pool:
  call void @share(ptr %job, i32 %threads, ptr %api, ptr %context, ptr null)
  ret ptr null
lead:
  %parallel = extractvalue %Team %team, 1
  %began = call i64 @nanoseconds()
  call void @share(ptr %job, i32 %threads, ptr %api, ptr %context, ptr %parallel)
  %ended = call i64 @nanoseconds()
  %spent = sub i64 %ended, %began
  %total = getelementptr %Team, ptr @team, i32 0, i32 2
  atomicrmw add ptr %total, i64 %spent monotonic
  ret ptr null
}
declare i32 @llvm.smin.i32(i32, i32)
declare i32 @llvm.smax.i32(i32, i32)
"""


def source(architecture: str) -> str:
    return _TYPES + _FLOAT_MODES[architecture] + _FUNCTIONS
