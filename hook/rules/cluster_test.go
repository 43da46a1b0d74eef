package rules

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"connectguard/internal/seeded"
)

func TestCheckClientEntries(t *testing.T) {
	const wildcard = "0.0.0.0:4646"
	own := ClientEntry{Endpoint: "10.0.0.1:4646", Checked: wildcard, Answers: true, Local: true}
	for name, test := range map[string]struct {
		entries []ClientEntry
		want    Severity
	}{
		"one client":                    {entries: []ClientEntry{own}},
		"listed twice under other tags": {entries: []ClientEntry{own, own}},
		"an old address, now dead":      {entries: []ClientEntry{{Endpoint: "10.0.0.9:4646", Checked: wildcard}, own}},
		"an old address of this host":   {entries: []ClientEntry{own, {Endpoint: "10.9.0.1:4646", Checked: wildcard, Answers: true, Local: true}}},
		"an old port":                   {entries: []ClientEntry{own, {Endpoint: "10.0.0.1:5646", Local: true}}},
		"two names for one bind":        {entries: []ClientEntry{{Endpoint: "a:4646", Checked: "10.0.0.1:4646"}, {Endpoint: "b:4646", Checked: "10.0.0.1:4646"}}},
		"a client on another host":      {[]ClientEntry{own, {Endpoint: "10.0.0.2:4646", Checked: wildcard, Answers: true}}, Error},
		"two ports, seen from afar":     {[]ClientEntry{{Endpoint: "10.0.0.1:4646", Checked: wildcard}, {Endpoint: "10.0.0.1:5646", Checked: "[::]:5646"}}, Error},
		"two binds, seen from afar":     {[]ClientEntry{{Endpoint: "10.0.0.1:4646", Checked: "10.0.0.1:4646"}, {Endpoint: "10.0.0.2:4646", Checked: "10.0.0.2:4646"}}, Error},
		"two answers, seen from afar":   {[]ClientEntry{{Endpoint: "10.0.0.1:4646", Answers: true}, {Endpoint: "10.0.0.2:4646", Answers: true}}, Warning},
	} {
		if finding, _ := CheckClientEntries("n1", test.entries); finding.Severity != test.want {
			t.Errorf("%s: %+v, want severity %q", name, finding, test.want)
		}
	}
}

func TestCheckEntry(t *testing.T) {
	for name, test := range map[string]struct {
		facts EntryFacts
		want  Severity
	}{
		"healthy":                         {facts: EntryFacts{Alloc: AllocLive, Answering: true}},
		"merely critical":                 {facts: EntryFacts{Failing: true}},
		"finished":                        {EntryFacts{Alloc: AllocFinished, Answering: true}, Error},
		"on a node that is gone":          {EntryFacts{Node: NodeGone, Alloc: AllocUnlisted}, Error},
		"running under a failed agent":    {EntryFacts{Node: NodeGone, Alloc: AllocLive}, Warning},
		"no parent":                       {EntryFacts{ParentGone: true}, Error},
		"no parent, but it answers":       {EntryFacts{ParentGone: true, Answering: true}, Warning},
		"no parent, but its job runs":     {facts: EntryFacts{ParentGone: true, Alloc: AllocLive}},
		"no parent, in another cluster":   {EntryFacts{ParentGone: true, Alloc: AllocUnlisted, HasClient: true, ForeignClient: true}, Warning},
		"a proxy that never had a parent": {facts: EntryFacts{ParentGone: true, ParentGuessed: true, Answering: true}},
		"lost":                            {EntryFacts{Alloc: AllocLost}, Warning},
		"unlisted":                        {facts: EntryFacts{Alloc: AllocUnlisted}},
		"unlisted and critical":           {EntryFacts{Alloc: AllocUnlisted, Failing: true}, Warning},
		"unlisted, with its own client":   {facts: EntryFacts{Alloc: AllocUnlisted, Failing: true, HasClient: true}},
		"a pod that moved":                {EntryFacts{Node: NodeVirtual, Failing: true, MovedTo: "b-virtual"}, Warning},
		"a pod that is moving":            {facts: EntryFacts{Node: NodeVirtual, MovedTo: "b-virtual"}},
		"external":                        {facts: EntryFacts{Node: NodeExternal, Failing: true, ParentGone: true}},
	} {
		if finding, _ := CheckEntry(test.facts); finding.Severity != test.want {
			t.Errorf("%s: %+v, want severity %q", name, finding, test.want)
		}
	}
}

func TestOnlyProofMakesAnEntryDead(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		facts := rapid.Make[EntryFacts]().Draw(t, "facts")
		facts.Node = NodeState(rapid.IntRange(0, int(NodeVirtual)).Draw(t, "node"))
		facts.Alloc = AllocState(rapid.IntRange(0, int(AllocFinished)).Draw(t, "alloc"))
		proof := facts.Alloc == AllocFinished || facts.Node == NodeGone || facts.ParentGone
		untouchable := facts.Alloc == AllocLive || facts.Node == NodeVirtual || facts.Node == NodeExternal
		if finding, _ := CheckEntry(facts); finding.Severity == Error && (!proof || untouchable) {
			t.Fatalf("%+v", finding)
		}
	})
}

func TestCheckDuplicates(t *testing.T) {
	pair := func(first, second string, port int) []Advertised {
		return []Advertised{{"a", "198.51.100.11", first, 20001}, {"b", "198.51.100.12", second, port}}
	}
	for name, test := range map[string]struct {
		sidecars []Advertised
		want     Severity
	}{
		"each its own":           {sidecars: pair("10.0.0.1", "10.0.0.2", 20001)},
		"loopback has its rule":  {sidecars: pair("127.0.0.1", "127.0.0.1", 20002)},
		"so have host names":     {sidecars: pair("a.example", "b.example", 20002)},
		"two agents on one host": {sidecars: []Advertised{{"a", "10.0.0.1", "10.0.0.1", 1}, {"b", "10.0.0.1", "10.0.0.1", 2}}},
		"virtual machines":       {pair("10.0.2.15", "::ffff:10.0.2.15", 20002), Error},
		"perhaps behind a NAT":   {pair("203.0.113.7", "203.0.113.7", 20002), Warning},
		"the very same port":     {pair("203.0.113.7", "203.0.113.7", 20001), Error},
	} {
		findings := CheckDuplicates(test.sidecars)
		if test.want == "" && len(findings) == 0 {
			continue
		}
		if len(findings) != 1 || findings[0].Severity != test.want || !strings.Contains(findings[0].Message, "a and b") {
			t.Errorf("%s: %+v, want severity %q", name, findings, test.want)
		}
	}
}

func TestCheckSyncBlamesTheNodeOnlyWhenNothingSyncs(t *testing.T) {
	for want, facts := range map[Severity]SyncFacts{
		"":      {AgentID: "1", Services: 2}, // a node from before node ids has none in the catalog
		Warning: {AgentID: "1", CatalogID: "1", Services: 2, Missing: []string{"web"}},
		Error:   {AgentID: "1", CatalogID: "1", Services: 1, Missing: []string{"web"}},
	} {
		if finding, _ := CheckSync(facts); finding.Severity != want {
			t.Errorf("%+v: %+v, want severity %q", facts, finding, want)
		}
	}
}
